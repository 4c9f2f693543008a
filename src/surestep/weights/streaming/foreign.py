"""Weights that another library has quantized. They stay its own objects, and their bytes are streamed."""

from typing import Any

import torch
from torch import Tensor, nn

from surestep.utils.torch_private import make_subclass, subclasses_ignored
from surestep.weights.streaming.entries import Entry, Lent, OnReplaced


class ForeignEntry(Entry):
    """Between calls the weight is on the CPU, and says so."""

    def outlines(self) -> list[Tensor]:
        return [torch.empty_like(leaf, device="meta").contiguous() for leaf in _leaves(self.weights[0])]

    def move_into(self, host: list[Tensor], device: torch.device, on_replaced: OnReplaced) -> None:
        old = self.weights[0]
        if old.device != device:  # bitsandbytes quantizes as it moves, and moves its scales along.
            old = old.to(device)
        for part, leaf in zip(host, _leaves(old), strict=True):
            part.copy_(leaf)
        self.weights[0] = _rebuilt(old, list(host))
        for parameters, name, _ in self.places[0]:
            parameters[name] = self.weights[0]
        self._host = host

    def views(self, gpu: list[Tensor]) -> list[Any]:
        return [Lent(_rebuilt(self.weights[0], list(gpu)))]

    def version(self) -> int | None:
        weight = self.weights[0]
        if self.places[0][0].weight is not weight:
            return None
        leaves = _leaves(weight)
        if list(map(Tensor.data_ptr, leaves)) != list(map(Tensor.data_ptr, self._host)):
            return None
        return weight._version + sum(part._version for part in self._host)


def can_stream(weight: Any) -> bool:
    """A subclass either has bytes of its own, as GGUF's and bitsandbytes' do, or names its inner tensors."""
    if type(weight) in (Tensor, nn.Parameter):
        return True
    if hasattr(weight, "__tensor_flatten__"):
        return all(can_stream(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
    return type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__


def _leaves(weight: Any) -> list[Tensor]:
    if hasattr(weight, "__tensor_flatten__"):
        return [leaf for name in weight.__tensor_flatten__()[0] for leaf in _leaves(getattr(weight, name))]
    with subclasses_ignored():
        return [weight.as_subclass(Tensor).detach()]


def _rebuilt(weight: Any, leaves: list[Tensor]) -> Any:
    """Like `weight`, on the first of `leaves`, which it takes out of that list."""
    if hasattr(weight, "__tensor_flatten__"):
        names, context = weight.__tensor_flatten__()
        inner = {name: _rebuilt(getattr(weight, name), leaves) for name in names}
        new = type(weight).__tensor_unflatten__(inner, context, weight.shape, weight.stride())
        return nn.Parameter(new, False) if isinstance(weight, nn.Parameter) else new
    values = leaves.pop(0)
    if type(weight) is Tensor:
        return values
    new, address = make_subclass(type(weight), values, False), _leaves(weight)[0].data_ptr()
    for name, value in vars(weight).items():
        is_alias = type(value) is Tensor and value.data_ptr() == address
        vars(new)[name] = values if is_alias else value
    return new
