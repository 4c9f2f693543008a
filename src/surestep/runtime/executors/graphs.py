"""CUDA graphs of a model's calls, and the memory that those of a pipeline share."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from surestep.blocks.dit.backends import active_backend
from surestep.ops.backend import forced_backend
from surestep.runtime.executors.base import Outcome
from surestep.runtime.executors.cuda_graph import CudaGraph, uses_malloc_async
from surestep.runtime.guards.snapshot import Snapshot
from surestep.utils import arguments, torch_private
from surestep.weights.channels_last import as_stored

MOST_GRAPHS = 8
_MOST_SIGHTINGS = 256
# Graphs share pools and cuBLAS's workspace, so each waits until the last one's output is copied out.
one_at_a_time = threading.RLock()


class Recording(Protocol):
    """Device work that can be done again, at the same addresses and with the same scalars."""

    def capturing(self) -> AbstractContextManager[None]: ...

    def wait_for_others(self) -> None:
        """Until the device has finished earlier replays, which use the same memory."""

    def replay(self) -> None: ...


# By the type of device. Each takes the device, and a recording whose memory to share or else None.
FACTORIES: dict[str, Callable[[torch.device, Any], Recording]] = {"cuda": CudaGraph}


class Captured(Protocol):
    """What a pool needs of a graph, so that later ones share its memory."""

    device: torch.device
    recording: Recording


Kept = TypeVar("Kept", bound=Captured)


def can_capture(device: torch.device, only_our_code: bool = False) -> bool:
    """Other code may break a capture, which cudaMallocAsync does not survive."""
    return device.type in FACTORIES and (only_our_code or not uses_malloc_async(device))


class Graph:
    def __init__(
        self,
        run: Callable[[dict[str, Any]], Any],
        named: dict[str, Any],
        device: torch.device,
        sibling: Captured | None,
    ) -> None:
        self.device = device
        # All that the call reads, where that is much less than the whole model.
        self.snapshot: Snapshot | None = None
        self.recording: Recording = FACTORIES[device.type](device, sibling and sibling.recording)
        with torch.inference_mode(False), torch.no_grad():
            own = arguments.map_tensors(lambda tensor: tensor.to(device, copy=True), named)
            self._inputs = arguments.tensors_in(own)
            if not uses_malloc_async(device):
                with self.recording.capturing():
                    self._outcome = tuple(Outcome.of(run(own)))
                return
            # The outputs lie in memory from before the capture, so that no tensor outlives it.
            self._outcome = arguments.map_tensors(Tensor.clone, tuple(Outcome.of(run(own))))
            with self.recording.capturing():
                torch_private.foreach_copy(
                    arguments.tensors_in(self._outcome), arguments.tensors_in(Outcome.of(run(own)))
                )

    def replay(self, named: dict[str, Any], scale: float = 1.0) -> Outcome:
        """Start the call. Its output, times `scale`, comes in new tensors."""
        with one_at_a_time:
            self.recording.wait_for_others()
            torch_private.foreach_copy(self._inputs, arguments.tensors_in(named))
            self.recording.replay()
            copy = Tensor.clone if scale == 1 else lambda tensor: tensor * scale
            return Outcome(*arguments.map_tensors(copy, self._outcome))


class Pool:
    """The models that were accelerated together. Their graphs use the same memory in turn."""

    def __init__(self) -> None:
        self._members: weakref.WeakSet[Graphs[Any]] = weakref.WeakSet()

    def admit(self, member: "Graphs[Any]") -> None:
        with one_at_a_time:
            self._members.add(member)

    def any_graph_on(self, device: torch.device) -> Captured | None:
        every = (graph for member in self._members for graph in member.captured())
        return next((graph for graph in every if graph.device == device), None)

    def drop_graphs(self) -> bool:
        """Whether there were any. The memory is freed only with the last of them."""
        with one_at_a_time:
            holders = [member for member in self._members if member.captured()]
            for member in holders:
                member.reset()
        return bool(holders)


class Graphs(Generic[Kept]):
    """Valid for one state of the model: `reset` it whenever that changes."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._graphs: OrderedDict[Hashable, Kept] = OrderedDict()
        self._sightings: set[Hashable] = set()
        self._watchers: list[weakref.ref[Any]] = []
        self.refused: set[Hashable] = set()
        self._settings: tuple[Any, ...] = ()
        pool.admit(self)

    def captured(self) -> list[Kept]:
        return list(self._graphs.values())

    def follow_settings(self) -> None:
        settings = read_settings()
        if settings != self._settings:
            self.reset()
            self._settings = settings

    def reset(self) -> None:
        for kept in (self._graphs, self._sightings, self._watchers, self.refused):
            kept.clear()

    def get(self, key: Hashable) -> Kept | None:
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
        self: "Graphs[Graph]",
        key: Hashable,
        run: Callable[[dict[str, Any]], Any],
        named: dict[str, Any],
        device: torch.device,
        weights: Iterable[Tensor],
    ) -> Graph:
        with one_at_a_time:
            self.make_room()
            graph = Graph(run, named, device, self._pool.any_graph_on(device))
            # A replay starts before the model is checked, so it must never meet a freed weight.
            self._watchers = self.watch(weights)
            self.keep(key, graph)
        return graph

    def make_room(self) -> None:
        if len(self._graphs) >= MOST_GRAPHS:
            self._graphs.popitem(last=False)

    def watch(self, weights: Iterable[Tensor]) -> list[weakref.ref[Any]]:
        """While these references are held, freeing any of the weights drops all the graphs."""
        graphs = self._graphs
        return [weakref.ref(as_stored(each).untyped_storage(), lambda _: graphs.clear()) for each in weights]

    def keep(self, key: Hashable, graph: Kept) -> None:
        self._graphs[key] = graph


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
