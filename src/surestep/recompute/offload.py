"""Move what is saved for the backward pass to host memory, but only when the next stage would not fit.

The tensor that was saved first is needed last, so it goes first. A tensor that had to go once is copied as
soon as it is saved in later steps, beside the computation. An offloaded tensor is empty until it is fetched.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surestep.recompute import host_memory
from surestep.recompute.host_memory import HostBuffer, HostPool
from surestep.utils.context import set_to

# Bytes. A smaller tensor is not worth a copy.
SMALLEST = 2**22
# Of the VRAM. The rest is for the allocator's gaps and cuDNN's workspace.
USABLE = 0.9

current: ContextVar["Offloader | None"] = ContextVar("offloader", default=None)


@dataclass(eq=False)
class Tracked:
    tensor: Callable[[], Any]  # a weak reference
    layout: tuple[torch.Size, tuple[int, ...]]  # shape and strides
    nbytes: int
    # How many were saved before it. With its size, that identifies it in the next step. State has none.
    position: int | None = None
    host: HostBuffer | None = None
    # The event of a copy that has not been waited for, and its VRAM, which must not be freed before that.
    copy: Any = None
    in_flight: Tensor | None = None
    is_offloaded: bool = False


class Offloader:
    def __init__(
        self, gpu: host_memory.TwoWayGpu, vram: int | None, state: Callable[[], Iterable[Tensor]]
    ) -> None:
        self._gpu, self._vram, self._state, self.pool = gpu, vram, state, HostPool(gpu)
        self._saved: list[Tracked] = []
        self._offloaded_state: list[Tracked] = []
        self._offloaded_before: set[tuple[int, int]] = set()
        self._limit: float | None = None

    @property
    def has_offloaded(self) -> bool:
        return self.pool.nbytes > 0

    def forget_limit(self) -> None:
        """Other processes may have taken or freed VRAM."""
        self._limit = None

    def make_room(self, nbytes: float, spared: Sequence[Tracked] = ()) -> None:
        """As far as it can. The caller goes ahead in any case, since `nbytes` errs on the high side."""
        for tracked in self._candidates():
            if tracked not in spared:
                if self._fits(nbytes):
                    return
                self._offload(tracked)

    def track(self, x: Tensor, group: list[Tracked]) -> Tensor:
        """What to save in place of `x`. It may be read only after `fetch(group)`."""
        if not _is_movable(x) or _has_saved_tensor_hooks():
            return x
        alias = x.detach()  # It shares the version counter, so autograd still notices a write to `x`.
        tracked = Tracked(weakref.ref(alias), (x.shape, x.stride()), x.nbytes, len(self._saved))
        weakref.finalize(alias, self._untrack, tracked).atexit = False
        self._saved.append(tracked)
        group.append(tracked)
        if (tracked.position, tracked.nbytes) in self._offloaded_before:
            self._download(tracked, alias)
        return alias

    def fetch(self, group: Sequence[Tracked], nbytes: float) -> None:
        """With room for `nbytes` beside them. Those that are needed next are prefetched if they fit too."""
        group = [tracked for tracked in group if tracked in self._saved]  # A backward pass frees them.
        self.make_room(nbytes + sum(tracked.nbytes for tracked in group if tracked.is_offloaded), group)
        for tracked in group:
            self._upload(tracked)
        earlier = self._saved[: self._saved.index(group[0])][-len(group) :] if group else []
        for tracked in reversed(earlier):
            if tracked.is_offloaded and self._fits(nbytes + tracked.nbytes):
                self._upload(tracked)
        for tracked in group:
            self._wait(tracked)

    def fetch_state(self) -> None:
        """Its host copies are dropped, since the state is about to change."""
        while self._offloaded_state:
            self._upload(self._offloaded_state[-1])
            self._release(self._offloaded_state[-1])
            self._offloaded_state.pop()

    def _fits(self, nbytes: float) -> bool:
        if self._limit is None:
            capacity = self._gpu.capacity()
            self._limit = USABLE * min(capacity, self._vram or capacity)
        return self._gpu.allocated() + nbytes <= self._limit

    def _candidates(self) -> Iterator[Tracked]:
        yield from [tracked for tracked in self._saved if not tracked.is_offloaded]
        for tensor in filter(_is_movable, self._state()):
            yield Tracked(weakref.ref(tensor), (tensor.shape, tensor.stride()), tensor.nbytes)

    def _offload(self, tracked: Tracked) -> None:
        if (tensor := tracked.tensor()) is None:  # Its finalizer was interrupted.
            self._untrack(tracked)
            return
        if not self._download(tracked, tensor):
            return
        self._wait(tracked)
        if tracked.position is None:
            self._offloaded_state.append(tracked)
        else:
            self._offloaded_before.add((tracked.position, tracked.nbytes))
        with torch.inference_mode(False):
            tensor.data, tracked.is_offloaded = tensor.new_empty(0), True

    def _download(self, tracked: Tracked, tensor: Tensor) -> bool:
        """Whether it has a copy on the host, or one under way."""
        if tracked.host is None:
            if (host := self.pool.take(tracked.nbytes)) is None:
                warnings.warn("surestep cannot offload any more, since the RAM is full", stacklevel=1)
                return False
            tracked.in_flight = source = tensor.view(-1).view(torch.uint8)
            tracked.copy, tracked.host = self._gpu.download(host.bytes, source), host
        return True

    def _upload(self, tracked: Tracked) -> None:
        if tracked.is_offloaded and tracked.host is not None and (tensor := tracked.tensor()) is not None:
            self._wait(tracked)
            with torch.inference_mode(False):
                tracked.in_flight = memory = self._gpu.empty(tracked.nbytes)
                tracked.copy = self._gpu.upload(memory, tracked.host.bytes)
                values = memory.view(tensor.dtype).as_strided(*tracked.layout)
                tensor.data, tracked.is_offloaded = values, False

    def _wait(self, tracked: Tracked) -> None:
        if tracked.copy is not None:
            self._gpu.wait(tracked.copy)
        elif tracked.in_flight is not None:  # An interrupt came before the copy's event was stored.
            self._gpu.wait_for_all()
        tracked.copy = tracked.in_flight = None

    def _release(self, tracked: Tracked) -> None:
        self._wait(tracked)
        host, tracked.host = tracked.host, None
        if host is not None:
            self.pool.give_back(host)

    def _untrack(self, tracked: Tracked) -> None:
        self._release(tracked)
        self._saved = [other for other in self._saved if other is not tracked]


class Offloading:
    """One VAE's offloading, on whichever GPU it is called. A pickle or a copy keeps only `vram`.

    `state` lists tensors that are idle until `fetch_state`. They are offloaded last.
    """

    def __init__(self, vram: int | None = None, state: Callable[[], Iterable[Tensor]] = tuple) -> None:
        self._vram, self._state = vram, state
        self.offloaders: dict[torch.device, Offloader] = {}

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        offloader = None
        if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            if device not in self.offloaders and (gpu := host_memory.gpu_of(device)):
                self.offloaders[device] = Offloader(gpu, self._vram, self._state)
            if offloader := self.offloaders.get(device):
                offloader.forget_limit()
        with set_to(current, offloader):
            yield

    def fetch_state(self) -> None:
        for offloader in self.offloaders.values():
            offloader.fetch_state()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._vram,)


def make_room(nbytes: float) -> None:
    """For work between the stages, which make their own."""
    if offloader := current.get():
        offloader.make_room(nbytes)


def _is_movable(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.nbytes >= SMALLEST and tensor.is_contiguous()


def _has_saved_tensor_hooks() -> bool:
    """Checkpointing and `save_on_cpu` decide themselves what is kept, and where."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return False
    except RuntimeError:
        return True
