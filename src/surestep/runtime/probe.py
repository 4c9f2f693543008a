"""Compare a rewrite with the block's own forward, once for each configuration, type and device.

The comparison runs on a new block with weights and inputs from a private generator, so it needs nothing of
the user's: no hook fires, no weight has to be loaded, and the random state stays as it is.
"""

import math
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from surestep.blocks.call import Call, Noise, Rewrite, Specimen
from surestep.errors import one_line
from surestep.ops.backend import forced_backend
from surestep.runtime import arguments, layout

# Some times what rounding alone gives, and far below what a wrong formula does. fp32 leaves room for TF32.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2}
_FULL_PRECISION_TOLERANCE = 5e-3
_NOISE_PERIOD = 65_537

_verdicts: dict[tuple[Any, ...], str | None] = {}


def why_distrusted(
    block: nn.Module, rewrite: Rewrite, device: torch.device, dtype: torch.dtype
) -> str | None:
    if rewrite.specimen is None:
        return None
    try:
        specimen = rewrite.specimen(block)
    except (AttributeError, KeyError, TypeError) as error:
        return f"is not built as we expect: {error}"
    kind = type(block)
    key = (kind.forward, rewrite, repr(specimen), device, dtype, forced_backend())
    if key not in _verdicts:
        _verdicts[key] = verdict = _judge(kind, rewrite, specimen, device, dtype)
        if verdict:
            warnings.warn(f"surestep leaves {kind.__name__} to diffusers: it {verdict}", stacklevel=1)
    return _verdicts[key]


def _judge(
    kind: type, rewrite: Rewrite, specimen: Specimen, device: torch.device, dtype: torch.dtype
) -> str | None:
    try:
        with torch.inference_mode(False), torch.no_grad():
            distance = _compare(kind, rewrite, specimen, _NoiseSource(device, dtype))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"failed its probe with {one_line(error)}"
    if distance <= _TOLERANCES.get(dtype, _FULL_PRECISION_TOLERANCE):
        return None
    return f"differs from its rewrite by {distance:.1e} on a probe"


class _NoiseSource:
    """Repeats one short random sequence, since drawing millions of numbers takes seconds on a CPU."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.period = _noise_period().to(device, dtype)
        self._start = 0

    def draw(self, shape: tuple[int, ...], deviation: float = 1.0) -> Tensor:
        count = math.prod(shape)
        self._start += 7919
        period = self.period.roll(self._start) * deviation
        return period.repeat(count // _NOISE_PERIOD + 1).resize_(shape)


@cache
def _noise_period() -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(_NOISE_PERIOD, generator=generator, dtype=torch.float32, device="cpu")


def _compare(kind: type, rewrite: Rewrite, specimen: Specimen, noise: _NoiseSource) -> float:
    with torch.device("meta"):
        block = kind(**specimen.settings).eval()
    _fill(block, noise)
    inputs = {name: _make_input(value, noise) for name, value in specimen.inputs.items()}
    layout.arrange(block.modules())
    expected = arguments.tensors_in(block(**inputs))[0].float()
    result = arguments.tensors_in(rewrite.forward(Call(foreign={}), block, **inputs))[0].float()
    return ((result - expected).norm() / expected.norm()).item()


def _fill(block: nn.Module, noise: _NoiseSource) -> None:
    for module in block.modules():
        for name, blank in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if blank.dim() > 1:
                values = noise.draw(blank.shape, math.prod(blank.shape[1:]) ** -0.5)
            else:
                values = noise.draw(blank.shape, 0.3) + (name == "weight")
            setattr(module, name, nn.Parameter(values) if isinstance(blank, nn.Parameter) else values)


def _make_input(value: Any, noise: _NoiseSource) -> Any:
    if isinstance(value, Noise):
        return noise.draw(value)
    if isinstance(value, tuple):
        return tuple(_make_input(item, noise) for item in value)
    return noise.period.new_tensor(value) if isinstance(value, list) else value
