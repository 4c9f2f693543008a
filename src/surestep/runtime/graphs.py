"""CUDA graphs of one model's calls, which share one memory pool."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surestep.blocks.side_stream import SideStream
from surestep.ops.backend import forced_backend
from surestep.runtime import arguments

MOST_GRAPHS = 8
_MOST_SIGHTINGS = 256
_capturing = threading.Lock()


class Graph:
    def __init__(
        self, run: Callable[[dict[str, Any]], Any], named: dict[str, Any], device: torch.device, pool: Any
    ) -> None:
        with _capturing, torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
            # What the uncaptured call left in the allocator's cache is of no use to the graph's own pool.
            torch.cuda.empty_cache()
            own = arguments.map_tensors(lambda tensor: tensor.to(device, copy=True), named)
            self._inputs = arguments.tensors_in(own)
            self.graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(_stream(device, "main")):
                self.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output = run(own)
                    self._magnitudes = arguments.largest_magnitudes(self._output)
                finally:
                    self.graph.capture_end()

    def replay(self, named: dict[str, Any]) -> tuple[Any, Tensor]:
        """Start the call. Returns a copy of its output, and that output's largest magnitudes."""
        torch._foreach_copy_(self._inputs, arguments.tensors_in(named))
        self.graph.replay()
        return arguments.map_tensors(Tensor.clone, self._output), self._magnitudes


class Graphs:
    """Valid for one state of the model: `reset` it whenever that changes."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._sightings: set[Hashable] = set()
        self._watchers: list[weakref.ref[Any]] = []
        self.refused: set[Hashable] = set()
        self._settings: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return len(self._graphs)

    def follow_settings(self) -> None:
        settings = _read_settings()
        if settings != self._settings:
            self._settings = settings
            self.reset()

    def reset(self) -> None:
        for held in (self._graphs, self._sightings, self._watchers, self.refused):
            held.clear()

    def get(self, key: Hashable) -> Graph | None:
        graph = self._graphs.get(key)
        if graph is not None:
            self._graphs.move_to_end(key)
        return graph

    def note_run(self, key: Hashable) -> None:
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings.add((key, threading.get_ident()))

    def is_warm(self, key: Hashable) -> bool:
        """Whether this thread has run the call: libraries set themselves up on first use, for each thread."""
        return (key, threading.get_ident()) in self._sightings and key not in self.refused

    def capture(
        self,
        key: Hashable,
        run: Callable[[dict[str, Any]], Any],
        named: dict[str, Any],
        device: torch.device,
        weights: Iterable[Tensor],
    ) -> Graph:
        graphs = self._graphs
        if len(graphs) >= MOST_GRAPHS:
            graphs.popitem(last=False)
        graph = Graph(run, named, device, next(iter(graphs.values())).graph.pool() if graphs else None)
        # A replay starts before the model is checked, so it must never meet a freed weight.
        self._watchers = [
            weakref.ref(weight.untyped_storage(), lambda _: graphs.clear()) for weight in weights
        ]
        graphs[key] = graph
        return graph


def _read_settings() -> tuple[Any, ...]:
    """The process-wide settings that choose kernels."""
    backends: Any = torch.backends
    cuda, cudnn, matmul = backends.cuda, backends.cudnn, backends.cuda.matmul
    # The older flags for TF32 raise once the newer ones have been set.
    newer_flags = hasattr(cudnn, "conv")
    return (
        forced_backend(),
        (matmul.fp32_precision, cudnn.conv.fp32_precision)
        if newer_flags
        else (matmul.allow_tf32, cudnn.allow_tf32),
        getattr(matmul, "allow_fp16_accumulation", False),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        (cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
    )


def side_stream(device: torch.device) -> SideStream | None:
    """Only within a capture: outside one, switching streams costs the host more than it saves the card."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return SideStream(_stream(device, "side")) if is_capturing else None


@cache
def _stream(device: torch.device, role: str) -> torch.cuda.Stream:
    # The same ones for the whole process: cuBLAS keeps a workspace for every stream that it meets.
    return torch.cuda.Stream(device)
