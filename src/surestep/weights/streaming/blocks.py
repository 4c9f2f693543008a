"""A model's blocks on the GPU: some stay, and the others are copied in just ahead of their turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from surestep.utils.interrupts import run_to_completion
from surestep.weights.streaming.gpu import Gpu
from surestep.weights.streaming.group import Group
from surestep.weights.streaming.spread import SLOTS, spread


class _Buffer:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        with torch.inference_mode(False):  # Or only calls in that mode could write it.
            self.memory = gpu.empty(nbytes)
        # The block and the version of it that this holds, or will once `event` has passed.
        self.block: int | None = None
        self.version: int | None = None
        self.event: Any = None
        self.views: dict[int, list[list[Any]]] = {}


class Blocks:
    """They go by their index in `groups`."""

    def __init__(self, groups: list[Group], gpu: Gpu) -> None:
        self.groups, self._gpu = groups, gpu
        self._resident: dict[int, _Buffer] = {}
        self._slots: list[_Buffer] = []
        self._lent: dict[int, _Buffer] = {}
        # The order of the latest call, which the next will probably repeat. The last leads to the first.
        self._next = {index: (index + 1) % len(groups) for index in range(len(groups))}
        self._latest = len(groups) - 1
        # Counts the changes to where blocks lie.
        self.moves = 0
        self._versions: list[int | None] = []
        # Whether a graph has used the slots last. It makes its own copies, so a prefetch would be wasted.
        self._is_replayed = False
        # During a capture, the blocks that have run.
        self._captured: set[int] | None = None

    @property
    def sizes(self) -> list[int]:
        return [group.nbytes for group in self.groups]

    @property
    def held(self) -> int:
        return sum(buffer.memory.nbytes for buffer in (*self._resident.values(), *self._slots))

    @property
    def streamed(self) -> list[int]:
        return [index for index in range(len(self.groups)) if index not in self._resident]

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    def shrink(self, room: int, streams: bool) -> None:
        """Free what `grow` would not keep."""
        plan = spread(self.sizes, room, streams)
        for index in self._resident.keys() - plan.resident:
            self.evict(index)
        if self._slots and self._slots[0].memory.nbytes != plan.slot:
            self.moves += 1
            self._slots = []

    def grow(self, room: int) -> None:
        plan = spread(self.sizes, room)
        for index in sorted(plan.resident - self._resident.keys()):
            self.moves += 1
            self._resident[index] = _Buffer(self._gpu, self.groups[index].nbytes)
        if plan.slot and not self._slots:
            self._slots = [_Buffer(self._gpu, plan.slot) for _ in range(SLOTS)]

    def evict(self, index: int) -> None:
        self.moves += 1
        self._resident.pop(index, None)
        for slot in self._slots:
            slot.views.pop(index, None)
            if slot.block == index:
                slot.block = None

    def begin_call(self, versions: list[int | None]) -> None:
        for index, buffer in self._resident.items():
            if buffer.version != versions[index]:
                buffer.block = None
        self._versions = versions
        if not self._is_replayed:
            self._prefetch()

    def ready_for_graph(self) -> None:
        """A replay acquires no block, and a capture must not wait for a copy that was started before it."""
        for index, buffer in self._resident.items():
            self._receive(buffer, index, self._versions[index])
        self._empty_slots()
        self._is_replayed = True

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """The copies become a branch of the graph, so none may reach into the next call."""
        try:
            self._captured = set()
            yield
            self._empty_slots()
        finally:
            self._captured = None
            for slot in self._slots:  # After a failed capture, its events cannot be waited for.
                slot.block = slot.event = None

    def lend(self, index: int) -> bool:
        """Put the block's copy on the GPU in the place of its weights. False if there is nothing to undo."""
        group = self.groups[index]
        if index in self._lent or (version := group.version()) is None:
            return False
        buffer = self._resident.get(index) or self._slot_for(index, spare=())
        if buffer is None:  # Each weight is then copied as it is read.
            return False
        if self._captured is None:
            self._is_replayed = False
        else:
            self._captured.add(index)
        if index != self._latest:
            self._next[self._latest], self._latest = index, index
        self._receive(buffer, index, version)
        if index not in buffer.views:
            buffer.views[index] = group.views(buffer.memory)
        self._lent[index] = buffer
        for entry, views in zip(group.entries, buffer.views[index], strict=True):
            entry.lend(views)
        return True

    def take_back(self, index: int) -> None:
        run_to_completion(lambda: self._take_back(index))
        if self._slots:
            self._prefetch()

    def end_call(self) -> None:
        """An interrupt may have left a block lent."""
        for index in list(self._lent):
            self._take_back(index)

    def _take_back(self, index: int) -> None:
        if (buffer := self._lent.get(index)) is None:
            return
        pairs = zip(self.groups[index].entries, buffer.views.get(index, ()), strict=False)
        are_in_place = [entry.take_back(views) for entry, views in pairs]
        if not all(are_in_place):
            del buffer.views[index]
        del self._lent[index]

    def _empty_slots(self) -> None:
        for slot in self._slots:
            slot.block = None
            self._await(slot)

    def _receive(self, buffer: _Buffer, index: int, version: int | None) -> None:
        if buffer.block != index or buffer.version != version:
            self._upload(buffer, index, version)
        self._await(buffer)

    def _await(self, buffer: _Buffer) -> None:
        if buffer.event is not None:
            self._gpu.wait(buffer.event)
            buffer.event = None

    def _upload(self, buffer: _Buffer, index: int, version: int | None) -> None:
        host, buffer.block = self.groups[index].host, None
        buffer.event = self._gpu.upload(buffer.memory[: host.nbytes], host)
        buffer.version = version
        buffer.block = index  # Last, so that no interrupt leaves it named after what it does not hold.

    def _prefetch(self) -> None:
        """In the order of use, as far ahead as there are slots."""
        claimed: list[_Buffer] = []
        coming = list(self._coming())
        for index in coming:
            buffer = self._resident.get(index)
            if buffer is None:
                if (buffer := self._slot_for(index, claimed, coming)) is None:
                    return
                claimed.append(buffer)
            if buffer.block != index and index not in self._lent:
                self._upload(buffer, index, self.groups[index].version())

    def _coming(self) -> Iterator[int]:
        index, streamed = self._latest, 0
        for _ in self.groups:
            index = self._next[index]
            streamed += index not in self._resident
            if streamed > SLOTS or index in (self._captured or ()):
                return
            yield index

    def _slot_for(self, index: int, spare: Any, coming: Any = ()) -> _Buffer | None:
        """The one that holds the block, or else one whose block is not needed soon."""
        free = [slot for slot in self._slots if slot not in spare and slot not in self._lent.values()]
        fitting = (slot for slot in free if slot.memory.nbytes >= self.groups[index].nbytes)
        return min(fitting, key=lambda slot: (slot.block != index, slot.block in coming), default=None)
