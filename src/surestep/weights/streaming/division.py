"""Sort a model's weights into those of each block and the rest. It works on the meta device too."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from surestep.weights.host import HostWeight
from surestep.weights.streaming.entries import Entry, Place, Places, is_plain
from surestep.weights.streaming.group import can_stream, entries_of, size_of
from surestep.weights.streaming.spread import spread


class Members(NamedTuple):
    """The weights of one group. `packs` are those among them that one matmul can serve."""

    weights: list[Places]
    packs: list[list[Places]]

    def entries(self, device: torch.device | None = None) -> list[Entry]:
        """With a `device`, those that the user has since moved elsewhere are left out."""

        def is_kept(places: Places) -> bool:
            weight = places[0].weight
            if device is None or weight is None:
                return True
            return weight.device == device if isinstance(weight, HostWeight) else not weight.is_meta

        packs = (pack for pack in self.packs if all(map(is_kept, pack)))
        return entries_of(filter(is_kept, self.weights), packs)


class Sizes(NamedTuple):
    """In bytes on the GPU."""

    blocks: list[int]
    outer: int
    fixed: int

    @property
    def total(self) -> int:
        return sum(self.blocks) + self.outer + self.fixed

    @property
    def least(self) -> int:
        """Besides `fixed`."""
        return self.outer + spread(self.blocks, 0).nbytes


class Division(NamedTuple):
    blocks: dict[nn.Module, Members]
    outer: Members
    # What stays on the GPU: quantized weights outside the blocks, and those of an unknown build.
    fixed: list[Places]

    def sizes(self) -> Sizes:
        blocks = [size_of(members.entries()) for members in self.blocks.values()]
        unknown = sum(own[0].weight.nbytes for own in self.fixed if not can_stream(own[0].weight))
        return Sizes(blocks, size_of(self.outer.entries()), size_of(entries_of(self.fixed)) + unknown)


def divide(module: nn.Module, blocks: Iterable[nn.Module], packs: Iterable[Sequence[Any]]) -> Division:
    """A weight that blocks share with each other, or with other layers, belongs to none of them."""
    members = {block: Members([], []) for block in blocks}
    owners = {layer: block for block in members for layer in block.modules()}
    places, outer, fixed = places_in(module), Members([], []), []
    homes: dict[int, Any] = {}
    for key, own in places.items():
        found = {owners.get(place.layer()) for place in own}  # type: ignore[arg-type]
        homes[key] = found.pop() if len(found) == 1 else None
        if can_stream(own[0].weight) and homes[key] is not None:
            members[homes[key]].weights.append(own)
        elif can_stream(own[0].weight) and is_plain(own[0].weight):
            outer.weights.append(own)
        else:
            fixed.append(own)
    for pack in packs:
        keys = [id(layer.weight) for layer in pack]
        if len(found := {homes.get(key) for key in keys}) == 1 and (block := found.pop()) is not None:
            members[block].packs.append([places[key] for key in keys])
    return Division({block: own for block, own in members.items() if own.weights}, outer, fixed)


def places_in(module: nn.Module) -> dict[int, Places]:
    """By the identity of the weight."""
    places: dict[int, Any] = {}
    for layer in module.modules():
        for name, weight in layer._parameters.items():
            if weight is not None:
                places.setdefault(id(weight), []).append(Place(layer._parameters, name, weakref.ref(layer)))
    return places
