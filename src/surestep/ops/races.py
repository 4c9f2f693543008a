"""Our matmuls without TMA were never tuned on the GPUs that need them, so each races the library there.
FlashAttention 3 races cuDNN, since its lead depends on the releases of both.

The times are kept in Triton's cache: were the winner to change between runs, so would the images' last bits.
"""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.errors import one_line
from surestep.ops.backend import forced_backend, has_tma

RACE_FORMAT = 1
# A smaller lead may be noise.
_LEAST_LEAD = 1.03
_ROUNDS, _CALLS = 5, 4

Function = Callable[..., Any]
# Takes a function from a shape to noise, and returns an op's arguments at a usual size.
Example = Callable[[Callable[..., Tensor]], tuple[Any, ...]]
# For code that is not ours. It raises if that cannot run, and otherwise returns what tells its builds apart.
TryOut = Callable[[torch.device, torch.dtype], object]


class Times(NamedTuple):
    """In seconds."""

    ours: float
    library: float

    @property
    def is_won(self) -> bool:
        return self.ours * _LEAST_LEAD < self.library


class Race:
    def __init__(
        self, name: str, ours: Function, library: Function, example: Example, try_out: TryOut | None = None
    ) -> None:
        self.name, self._runners, self._example, self._try_out = name, (ours, library), example, try_out
        self.errors: dict[tuple[torch.device, torch.dtype], str] = {}
        self._times: dict[tuple[torch.device, torch.dtype], Times | None] = {}

    def is_won(self, x: Any) -> bool:
        """`x` is the op's first argument. With TMA, or a forced back end, there is no race."""
        if not isinstance(x, Tensor) or has_tma(x.device) or forced_backend() == "triton":
            return True
        return self.is_faster(x.device, x.dtype)

    def is_faster(self, device: torch.device, dtype: torch.dtype) -> bool:
        times = self.times(device, dtype)
        return times is not None and times.is_won

    def times(self, device: torch.device, dtype: torch.dtype) -> Times | None:
        """None if it could not be run, as for lack of VRAM. The next process then tries again."""
        if (device, dtype) not in self._times:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None  # Waiting for the GPU would break the capture.
            self._times[device, dtype] = None
            # A new thread is outside the caller's modes, one of which skips launches.
            try:
                with ThreadPoolExecutor(1) as thread:
                    self._times[device, dtype] = thread.submit(self._recall_or_run, device, dtype).result()
            except Exception as error:
                self.errors[device, dtype] = one_line(error)
        return self._times[device, dtype]

    def _recall_or_run(self, device: torch.device, dtype: torch.dtype) -> Times:
        build = [self._try_out(device, dtype)] if self._try_out else []
        cache = import_module("triton.runtime.cache").get_cache_manager(self._key(device, dtype, *build))
        with suppress(TypeError, ValueError):  # It is not there, or is damaged.
            return Times(*map(float, json.loads(Path(cache.get_file("race.json")).read_bytes())))
        times = self._run(device, dtype)
        cache.put(json.dumps(times).encode(), "race.json")
        return times

    def _key(self, device: torch.device, dtype: torch.dtype, *build: object) -> str:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        versions = (import_module(name).__version__ for name in ("torch", "triton"))
        facts = RACE_FORMAT, self.name, gpu, dtype, *versions, torch.backends.cudnn.version(), *build
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _run(self, device: torch.device, dtype: torch.dtype) -> Times:
        """In turns, so that a change of the GPU's clock hits both. The first round compiles."""
        generator = torch.Generator(device).manual_seed(0)
        args = self._example(
            lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)
        )
        rounds = [[_seconds(each, args, device) for each in self._runners] for _ in range(_ROUNDS)]
        return Times(*map(min, zip(*rounds, strict=True)))


def _seconds(function: Function, args: tuple[Any, ...], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = perf_counter()
    for _ in range(_CALLS):
        function(*args)
    wait(device)
    return (perf_counter() - start) / _CALLS
