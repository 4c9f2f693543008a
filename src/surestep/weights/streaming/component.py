"""One part of a pipeline whose weights are offloaded, as the source that its calls get them from."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from surestep.utils.interrupts import run_to_completion
from surestep.weights.source import Resident
from surestep.weights.streaming.blocks import Blocks
from surestep.weights.streaming.division import Division, Members, Sizes
from surestep.weights.streaming.group import Group
from surestep.weights.streaming.outer import OuterWeights
from surestep.weights.streaming.planner import Planner

# In place of a block's index.
_OUTER = -1


class Component(Resident):
    """It holds no module: its model holds it, and a cycle would keep their VRAM after `del`."""

    def __init__(self, division: Division, is_denoiser: bool, planner: Planner) -> None:
        self.is_denoiser, self.planner = is_denoiser, planner
        self._indices = weakref.WeakKeyDictionary({block: i for i, block in enumerate(division.blocks)})
        self._members = [*division.blocks.values(), division.outer]
        # A lock, since no interrupt can leave one of those held.
        self._in_call = threading.Lock()
        self._rebuilds = 0
        self.blocks = Blocks(list(map(self._new_group, range(len(division.blocks)))), planner.gpu)
        self.outer = OuterWeights(self._new_group(_OUTER), planner.gpu)
        planner.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not managed."""
        return type(None), ()

    @property
    def is_running(self) -> bool:
        return self._in_call.locked()

    @property
    def total(self) -> int:
        return self.outer.group.nbytes + sum(self.blocks.sizes)

    @property
    def least(self) -> int:
        return Sizes(self.blocks.sizes, self.outer.group.nbytes, 0).least

    @property
    def held(self) -> int:
        return self.outer.held + self.blocks.held

    @property
    def is_pinned(self) -> bool:
        return all(group.is_pinned for group in (self.outer.group, *self.blocks.groups))

    def shrink(self, room: int, is_active: bool) -> None:
        self.blocks.shrink(room - self.outer.group.nbytes, streams=is_active)
        if not is_active and room < self.outer.held:
            self.outer.evict()

    def grow(self, room: int) -> None:
        self.blocks.grow(room - self.outer.group.nbytes)

    def acquire(self, block: nn.Module, size: tuple[str, int] = ("", 0)) -> AbstractContextManager[Any]:
        """`size` is the method that was called, and the number of elements in its arguments."""
        if torch.is_grad_enabled():  # Autograd would keep a buffer that the next block overwrites.
            return nullcontext()
        index = self._indices.get(block)
        return self._call(size) if index is None else self._block(index)

    def is_streaming(self) -> bool:
        return bool(self.blocks.streamed)

    def graph_key(self) -> Hashable | None:
        # Without slots, or from memory that is not pinned, a copy would wait for the host.
        if not self.is_running or (self.is_streaming() and not (self.is_pinned and self.blocks.has_slots)):
            return None
        return self.blocks.moves, self.outer.moves, self._rebuilds

    def ready_for_graph(self) -> None:
        self.blocks.ready_for_graph()

    def capturing(self) -> AbstractContextManager[Any]:
        return self.blocks.capturing()

    def make_room(self) -> bool:
        return self.is_running and self.planner.make_room(self)

    def release(self) -> None:
        """Free all of its VRAM."""
        with self.planner.lock:
            self._take_back()
            self.shrink(0, is_active=False)
            self.planner.forget_plan()

    @contextmanager
    def _call(self, size: tuple[str, int]) -> Iterator[None]:
        with self.planner.lock:
            if self.is_running:
                yield
                return
            self._take_back()
            versions = [self._follow(index) for index in range(len(self.blocks.groups))]
            self._follow(_OUTER)
            with self.planner.call(self, size), self._in_call, self._lending(versions):
                yield

    @contextmanager
    def _lending(self, versions: list[int | None]) -> Iterator[None]:
        try:
            self.outer.lend()
            self.blocks.begin_call(versions)
            yield
        finally:
            run_to_completion(self._take_back)

    @contextmanager
    def _block(self, index: int) -> Iterator[None]:
        with self._call(("block", 0)):
            is_lent = self.blocks.lend(index)
            try:
                yield
            finally:
                if is_lent:
                    self.blocks.take_back(index)

    def _take_back(self) -> None:
        self.blocks.end_call()
        self.outer.take_back()

    def _follow(self, index: int) -> int | None:
        """Take up the weights that have been replaced, cast or moved back. Returns the group's version."""
        group = self.outer.group if index == _OUTER else self.blocks.groups[index]
        members, version = self._members[index], group.version()
        if version is not None and (len(group) == len(members.weights) or len(group) == self._count(members)):
            return version
        self._replace(index, Group([], self.planner.gpu))
        self._replace(index, group := self._new_group(index, self.planner.gpu.device))
        return group.version()

    def _count(self, members: Members) -> int:
        return sum(len(entry.weights) for entry in members.entries(self.planner.gpu.device))

    def _replace(self, index: int, group: Group) -> None:
        self.planner.forget_plan()
        self._rebuilds += 1
        if index == _OUTER:
            self.outer.evict()
            self.outer = OuterWeights(group, self.planner.gpu)
        else:
            self.blocks.evict(index)
            self.blocks.groups[index] = group

    def _new_group(self, index: int, device: torch.device | None = None) -> Group:
        return Group(self._members[index].entries(device), self.planner.gpu, _dissolver(self, index))

    def _dissolve(self, index: int) -> None:
        """So that `to("cpu")` frees the VRAM, and the pinned copy of what it has moved."""
        with self.planner.lock:
            if not self.is_running:
                self.release()
                self._replace(index, Group([], self.planner.gpu))


def _dissolver(component: Component, index: int) -> Callable[[], None]:
    reference = weakref.ref(component)
    return lambda: alive._dissolve(index) if (alive := reference()) else None
