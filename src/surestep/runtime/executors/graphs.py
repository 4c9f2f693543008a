"""CUDA graphs of a model's calls, and the memory that those of a pipeline share."""

import gc
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surestep.blocks.dit.attention import active_backend
from surestep.blocks.side_stream import SideStream
from surestep.ops.backend import forced_backend
from surestep.runtime.guards.snapshot import Snapshot
from surestep.utils import arguments, torch_private
from surestep.weights.channels_last import as_stored

MOST_GRAPHS = 8
_MOST_SIGHTINGS = 256
# Graphs share pools and cuBLAS's workspace, so each waits until the last one's output is copied out.
_one_at_a_time = threading.RLock()
_latest_streams: dict[torch.device, torch.cuda.Stream] = {}


class Graph:
    def __init__(
        self, run: Callable[[dict[str, Any]], Any], named: dict[str, Any], device: torch.device, pool: Any
    ) -> None:
        self.device = device
        # All that the call reads, where that is much less than the whole model.
        self.snapshot: Snapshot | None = None
        with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
            # What the uncaptured call left in the allocator's cache is of no use to the graph's own pool.
            torch.cuda.empty_cache()
            own = arguments.map_tensors(lambda tensor: tensor.to(device, copy=True), named)
            self._inputs = arguments.tensors_in(own)
            self.graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(_stream(device, "main")), _collector_paused():
                self.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output = run(own)
                    self._magnitudes = arguments.largest_magnitudes(self._output)
                finally:
                    self.graph.capture_end()

    def replay(self, named: dict[str, Any], scale: float = 1.0) -> tuple[Any, Tensor]:
        """Start the call. Returns its output times `scale` in new tensors, and their largest magnitudes."""
        with _one_at_a_time:
            stream = torch.cuda.current_stream(self.device)
            if (latest := _latest_streams.get(self.device, stream)) != stream:
                stream.wait_stream(latest)
            _latest_streams[self.device] = stream
            torch_private.foreach_copy(self._inputs, arguments.tensors_in(named))
            self.graph.replay()
            copy = Tensor.clone if scale == 1 else lambda tensor: tensor * scale
            return arguments.map_tensors(copy, (self._output, self._magnitudes))


class Pool:
    """The models that were accelerated together. Their graphs use the same memory in turn."""

    def __init__(self) -> None:
        self._members: weakref.WeakSet[Graphs] = weakref.WeakSet()

    def admit(self, member: "Graphs") -> None:
        with _one_at_a_time:
            self._members.add(member)

    def any_graph_on(self, device: torch.device) -> Graph | None:
        held = (graph for member in self._members for graph in member.held())
        return next((graph for graph in held if graph.device == device), None)

    def drop_graphs(self) -> bool:
        """Whether there were any. The memory is freed only with the last of them."""
        with _one_at_a_time:
            holders = [member for member in self._members if member.held()]
            for member in holders:
                member.reset()
        return bool(holders)


class Graphs:
    """Valid for one state of the model: `reset` it whenever that changes."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._sightings: set[Hashable] = set()
        self._watchers: list[weakref.ref[Any]] = []
        self.refused: set[Hashable] = set()
        self._settings: tuple[Any, ...] = ()
        pool.admit(self)

    def held(self) -> list[Graph]:
        return list(self._graphs.values())

    def follow_settings(self) -> None:
        settings = read_settings()
        if settings != self._settings:
            self.reset()
            self._settings = settings

    def reset(self) -> None:
        for held in (self._graphs, self._sightings, self._watchers, self.refused):
            held.clear()

    def get(self, key: Hashable) -> Graph | None:
        graph = self._graphs.get(key)
        if graph is not None:
            with suppress(KeyError):  # Another model's thread may just have dropped it.
                self._graphs.move_to_end(key)
        return graph

    def refuse(self, key: Hashable) -> None:
        self._graphs.pop(key, None)
        self.refused.add(key)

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
        with _one_at_a_time:
            if len(graphs) >= MOST_GRAPHS:
                graphs.popitem(last=False)
            sibling = self._pool.any_graph_on(device)
            graph = Graph(run, named, device, sibling and sibling.graph.pool())
            # A replay starts before the model is checked, so it must never meet a freed weight.
            storages = (as_stored(weight).untyped_storage() for weight in weights)
            self._watchers = [weakref.ref(storage, lambda _: graphs.clear()) for storage in storages]
            graphs[key] = graph
        return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold an old graph, and destroying one breaks the capture that is under way."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_settings() -> tuple[Any, ...]:
    """The process-wide settings that choose kernels."""
    backends: Any = torch.backends
    cuda, cudnn, matmul = backends.cuda, backends.cudnn, backends.cuda.matmul
    # The older flags for TF32 raise once the newer ones have been set.
    newer_flags = hasattr(cudnn, "conv")
    return (
        forced_backend(),
        active_backend(),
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
    """Only within a capture: outside one, switching streams costs the host more than it saves the GPU."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return SideStream(_stream(device, "side")) if is_capturing else None


@cache
def _stream(device: torch.device, role: str) -> torch.cuda.Stream:
    # The same ones for the whole process: cuBLAS keeps a workspace for every stream that it meets.
    return torch.cuda.Stream(device)
