"""What is loaded and merged, for each weight and bias. It lies with the layers, which pipelines may share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from surestep.lora.deltas import Delta
from surestep.weights.channels_last import as_stored
from surestep.weights.host import HostWeight


class Slot(NamedTuple):
    """A layer's weight or bias. It goes by name, since a cast or a checkpoint may replace the tensor."""

    layer: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        """Its memory as it is laid out. Using a channels-last parameter itself would move it."""
        return as_stored(getattr(self.layer, self.attribute))


class Loaded(NamedTuple):
    delta: Delta
    # Of the adapter: later ones have higher numbers.
    serial: int


class Adapted(NamedTuple):
    """A slot's adapters. It is replaced and never modified, so that a failed switch can go back to it.

    It has the tensor's `original` and `checksum` only while some adapters are merged.
    """

    adapters: Mapping[str, Loaded] = {}
    scales: Mapping[str, float] = {}
    original: Any = None
    checksum: Any = None
    keeps_on_cpu: bool = False

    def with_weight(self, original: Tensor | None, checksum: Tensor | None) -> "Adapted":
        return Adapted(self.adapters, self.scales, original, checksum, self.keeps_on_cpu)

    def storage_device(self, weight: Tensor) -> torch.device:
        is_on_cpu = self.keeps_on_cpu or weight.is_meta or isinstance(weight, HostWeight)
        return torch.device("cpu") if is_on_cpu else weight.device

    def merged(self, device: torch.device) -> Tensor:
        """In fp32, so that any number of adapters is rounded once."""
        total = self.original.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        matrix = total if total.dim() == 2 else total.view(len(total), -1)
        for name, (delta, _) in self.adapters.items():
            if name in self.scales:
                delta.merge_into(matrix, self.original, self.scales[name])
        return total


_states: dict[str, WeakKeyDictionary[nn.Module, Adapted]] = {
    attribute: WeakKeyDictionary() for attribute in ("weight", "bias")
}


def states_of(modules: Iterable[nn.Module]) -> dict[Slot, Adapted]:
    known = [(attribute, dict(states.items())) for attribute, states in _states.items() if states]
    return {
        Slot(module, attribute): states[module]
        for module in modules
        for attribute, states in known
        if module in states
    }


def store(slot: Slot, state: Adapted) -> None:
    if state.adapters:
        _states[slot.attribute][slot.layer] = state
    else:
        _states[slot.attribute].pop(slot.layer, None)
