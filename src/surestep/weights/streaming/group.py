"""Weights that go to the GPU together. They lie in one pinned buffer, so that one copy moves them all."""

import mmap
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.weights.packing import part_of
from surestep.weights.streaming import foreign
from surestep.weights.streaming.entries import Entry, OnReplaced, Places, PlainEntry, QuantizedEntry, is_plain
from surestep.weights.streaming.gpu import Gpu
from surestep.weights.tensor import QuantizedWeight

# As PyTorch aligns tensors. Kernels are chosen by alignment, so anything less could change the result.
_ALIGNMENT = 512


def entries_of(weights: Iterable[Places], packs: Iterable[Sequence[Places]] = ()) -> list[Entry]:
    """Each of `packs` lies end to end if its weights are alike. What cannot be streamed is left out."""
    entries: list[Entry] = []
    taken: set[int] = set()
    for pack in (*packs, *([places] for places in weights)):
        members = [places[0].weight for places in pack]
        forms = {_form_of(weight) for weight in members}
        if len(forms) == 1 and len({*map(id, members)} - taken) == len(members):
            cls = forms.pop()[0]
            if cls is not None and (len(pack) == 1 or cls is not foreign.ForeignEntry):
                entries.append(cls(pack))
                taken.update(map(id, members))
    return entries


def can_stream(weight: Any) -> bool:
    return _form_of(weight)[0] is not None


def _form_of(weight: Any) -> tuple[Any, ...]:
    if weight is None or not weight.numel():
        return (None,)
    if is_plain(weight):
        return PlainEntry, weight.shape, weight.dtype
    if type(weight) is QuantizedWeight:
        return QuantizedEntry, weight.shape, weight.dtype, weight.stored.empty_form("meta").values.dtype
    return (foreign.ForeignEntry if foreign.can_stream(weight) else None,)


def size_of(entries: Iterable[Entry]) -> int:
    return sum(_round_up(outline.nbytes, _ALIGNMENT) for entry in entries for outline in entry.outlines())


class Group:
    def __init__(self, entries: list[Entry], gpu: Gpu, on_replaced: OnReplaced = None) -> None:
        self.entries, self.nbytes = entries, size_of(entries)
        self._outlines = [entry.outlines() for entry in entries]
        with torch.inference_mode(False), torch.no_grad():
            pages = _whole_pages(self.nbytes)
            self.host = part_of(pages, 0, (self.nbytes,), torch.uint8)
            for entry, parts in zip(entries, self.carve(self.host), strict=True):
                entry.move_into(parts, gpu.device, on_replaced)
        self.is_pinned = not self.nbytes or gpu.pin(pages, self)

    def __len__(self) -> int:
        return sum(len(entry.weights) for entry in self.entries)

    def carve(self, memory: Tensor) -> list[list[Tensor]]:
        """Each entry's tensors within a buffer that is laid out as `host` is."""
        start, carved = 0, []
        for outlines in self._outlines:
            parts = []
            for outline in outlines:
                parts.append(part_of(memory, start, outline.shape, outline.dtype))
                start += _round_up(outline.nbytes, _ALIGNMENT)
            carved.append(parts)
        return carved

    def views(self, memory: Tensor) -> list[list[Any]]:
        with torch.inference_mode(False):
            return [entry.views(parts) for entry, parts in zip(self.entries, self.carve(memory), strict=True)]

    def version(self) -> int | None:
        """Grows whenever a copy on the GPU goes stale. None once the layers hold other weights."""
        total = 0
        for entry in self.entries:
            if (version := entry.version()) is None:
                return None
            total += version
        return total


def _whole_pages(nbytes: int) -> Tensor:
    """Pinning works on pages, and fails for one that is pinned already."""
    length = _round_up(nbytes, mmap.PAGESIZE)
    memory = torch.empty(length + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
    start = -memory.data_ptr() % mmap.PAGESIZE
    return memory[start : start + length]


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
