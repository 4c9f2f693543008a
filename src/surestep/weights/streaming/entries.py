"""How each type of weight lies in its group's buffer, and how its copy on the GPU stands in for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.ops import Quantized
from surestep.utils.hooks import has_library_hook
from surestep.utils.interrupts import uninterrupted
from surestep.utils.torch_private import subclasses_ignored
from surestep.weights import packing
from surestep.weights.channels_last import as_stored, is_plain_tensor
from surestep.weights.host import HostWeight, Offloaded, OffloadedWeight
from surestep.weights.tensor import QuantizedWeight, Stored


class Place(NamedTuple):
    """Of a parameter. It holds the layer's table and not the layer, which holds us."""

    parameters: dict[str, Any]
    name: str
    layer: Callable[[], nn.Module | None]

    @property
    def weight(self) -> Any:
        return self.parameters.get(self.name)


# The places of one weight. A tied weight has several.
Places = Sequence[Place]
OnReplaced = Callable[[], None] | None


class Entry(ABC):
    """One weight, or several of one shape that a single matmul reads."""

    def __init__(self, places: Sequence[Places]) -> None:
        self.places = places
        self.weights = [own[0].weight for own in places]
        self._stored: list[Any] = []

    @abstractmethod
    def outlines(self) -> list[Tensor]:
        """Meta tensors like those that go to the GPU."""

    @abstractmethod
    def move_into(self, host: list[Tensor], device: torch.device, on_replaced: OnReplaced) -> None:
        """From now on the weights lie in `host`, and belong to `device`."""

    @abstractmethod
    def views(self, gpu: list[Tensor]) -> list[Any]:
        """What `lend` takes, one for each weight. They may be lent many times."""

    def lend(self, views: list[Any]) -> None:
        for places, weight, view in zip(self.places, self.weights, views, strict=True):
            for parameters, name, _ in places:
                if parameters.get(name) is weight:
                    parameters[name] = view.parameter

    def take_back(self, views: list[Any]) -> bool:
        """Safe to repeat. False if the views are of no more use."""
        for places, weight, view in zip(self.places, self.weights, views, strict=True):
            for parameters, name, _ in places:
                if parameters.get(name) is view.parameter:
                    parameters[name] = weight
        return True

    def version(self) -> int | None:
        """Grows whenever the values change. None if a weight has been replaced, moved or cast."""
        total = 0
        for places, weight, stored in zip(self.places, self.weights, self._stored, strict=True):
            if places[0].weight is not weight or vars(weight).get("stored", False) is not stored:
                return None
            total += stored.version()
        return total

    def _adopt(self, index: int, cls: type[HostWeight], stored: Any, on_replaced: OnReplaced) -> None:
        old = self.weights[index]
        if getattr(old, "stored", None) is not stored:
            self.weights[index] = replace_weight(self.places[index], cls.parameter(stored, old.requires_grad))
        stored.on_replaced = on_replaced
        self._stored.append(stored)


def _offloaded(weight: Any, device: torch.device) -> Any:
    """Its values, if it is offloaded already. They are then kept, since views of the weight share them."""
    is_offloaded = isinstance(weight, HostWeight) and weight.stored.is_offloaded and weight.device == device
    return weight.stored if is_offloaded else None


class Lent:
    """A parameter on the GPU, and what shows that other code has changed it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.version, self.address = parameter, parameter._version, parameter.data_ptr()
        self.requires_grad = parameter.requires_grad


class PlainEntry(Entry):
    def outlines(self) -> list[Tensor]:
        first, count = self.weights[0], len(self.weights)
        shape = first.shape if count == 1 else (count * len(first), first.shape[1])
        return [torch.empty(shape, dtype=first.dtype, device="meta")]

    def move_into(self, host: list[Tensor], device: torch.device, on_replaced: OnReplaced) -> None:
        for index, part in enumerate(self._parts(host[0])):
            part.copy_(values_of(self.weights[index]))
            stored = _offloaded(self.weights[index], device) or Offloaded(part, device)
            stored.original = part
            self._adopt(index, OffloadedWeight, stored, on_replaced)

    def views(self, gpu: list[Tensor]) -> list[Any]:
        return [Lent(nn.Parameter(part, requires_grad=False)) for part in self._parts(gpu[0])]

    def lend(self, views: list[Any]) -> None:
        for weight, view in zip(self.weights, views, strict=True):
            # matmul picks its kernel by this, even without gradients, and adding a LoRA changes it.
            if view.requires_grad != weight.requires_grad:
                with subclasses_ignored():
                    view.parameter.requires_grad = view.requires_grad = weight.requires_grad
        super().lend(views)

    def take_back(self, views: list[Any], may_move: bool = False) -> bool:
        """What a hook has written into the copy goes into the weight."""
        is_in_place = super().take_back(views)
        for places, weight, view in zip(self.places, self.weights, views, strict=True):
            with subclasses_ignored():
                version, has_moved = view.parameter._version, view.parameter.data_ptr() != view.address
            if has_moved and not may_move:
                is_in_place = False
                # Layerwise casting only casts it for the call, and back again.
                if (layer := places[0].layer()) is not None and not has_library_hook(layer):
                    weight.data = view.parameter.data.clone()
            elif version != view.version:
                weight.stored.assign(as_stored(view.parameter))
                view.version = version
        return is_in_place

    def _parts(self, whole: Tensor) -> list[Tensor]:
        return [whole] if len(self.weights) == 1 else packing.split(whole, len(self.weights))


class QuantizedEntry(Entry):
    """Only the 8-bit form goes to the GPU. The weight itself stays in its layer, and reads that."""

    def outlines(self) -> list[Tensor]:
        form, count = self.weights[0].stored.empty_form("meta"), len(self.weights)
        return [each.new_empty((count * len(each), *each.shape[1:])) for each in (form.values, form.scales)]

    def move_into(self, host: list[Tensor], device: torch.device, on_replaced: OnReplaced) -> None:
        for index, part in enumerate(self.views(host)):
            weight = self.weights[index]
            stored = _offloaded(weight, device) or weight.stored.offloaded_from(device)
            stored.quantize_into(part)
            self._adopt(index, QuantizedWeight, stored, on_replaced)

    def views(self, gpu: list[Tensor]) -> list[Any]:
        return Quantized(gpu[0], gpu[1], self.weights[0].dtype).chunk(len(self.weights))

    def lend(self, views: list[Any]) -> None:
        for stored, view in zip(self._stored, views, strict=True):
            stored.on_gpu = view

    def take_back(self, views: list[Any]) -> bool:
        for stored in self._stored:
            stored.on_gpu = None
        return True


def is_plain(weight: Any) -> bool:
    return is_plain_tensor(weight) or type(weight) is OffloadedWeight


def values_of(weight: Any) -> Tensor:
    return weight.stored.original if isinstance(weight, HostWeight) else as_stored(weight).detach()


def replace_weight(places: Places, new: Any) -> Any:
    """As the same object where PyTorch allows that, since optimizers and users keep lists of them."""
    old = places[0].weight
    with uninterrupted():  # The swap has several steps.
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:
            for parameters, name, _ in places:
                parameters[name] = new
            return new
    return old


def back_to_host(places: Places) -> None:
    """Make an offloaded weight an ordinary one on the CPU."""
    weight, cpu = places[0].weight, torch.device("cpu")
    if type(weight) is OffloadedWeight:
        replace_weight(places, nn.Parameter(weight.stored.original, weight.requires_grad))
    elif type(weight) is QuantizedWeight and weight.stored.is_offloaded:
        stored: Stored = weight.stored.offloaded_from(cpu)
        stored.is_offloaded = False
        replace_weight(places, QuantizedWeight.parameter(stored, weight.requires_grad))
