"""A weight whose exact values wait in host RAM, though it belongs to the GPU.

To everything else it is the tensor that it was. A read gives the exact values, and a write changes them and
whatever is made from them, so no way of changing a weight goes unseen.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from surestep.utils.interrupts import run_to_completion
from surestep.utils.torch_private import (
    make_wrapper_subclass,
    may_be_shared,
    no_torch_function,
    tree_leaves,
    tree_map,
)

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)


class HostValues(ABC):
    """What a weight and its views share."""

    device: torch.device
    original: Tensor
    # Whether the GPU holds nothing of it, except while `streaming` has put it there.
    is_offloaded = False
    # Called when its weight takes other values, as when the model is moved or cast.
    on_replaced: Callable[[], None] | None = None

    @abstractmethod
    def assign(self, values: Tensor) -> None: ...

    @abstractmethod
    def like(self, values: Tensor, device: torch.device) -> "HostValues":
        """Other values, kept in the same way."""

    def exact(self) -> Tensor:
        return self.original.to(self.device, copy=True)

    def for_matmul(self) -> Tensor:
        return self.exact()

    def hand_out(self) -> Tensor:
        """For a `state_dict`, through which the weight can be changed."""
        return self.original.detach()


class HostWeight(Tensor):
    __torch_function__ = no_torch_function
    stored: HostValues

    @staticmethod
    def __new__(cls, stored: HostValues, like: Tensor | None = None) -> Any:
        """`like` has the shape and strides of a view."""
        like = stored.original if like is None else like
        with torch.inference_mode(False):
            layout = like.shape, like.stride(), like.storage_offset() * (like is not stored.original)
            self = make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=stored.device)
        self.stored = stored
        return self

    @classmethod
    def parameter(cls, stored: HostValues, requires_grad: bool) -> Any:
        return nn.Parameter(cls(stored), requires_grad)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        old = self.stored
        if not (type(values) is type(self) and values._is_whole()):
            plain = values.clone() if isinstance(values, HostWeight) else values
            values = type(self)(old.like(plain, values.device))

        def rebind() -> None:
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
            self.stored = values.stored

        run_to_completion(rebind)
        if self.stored is not old and old.on_replaced is not None:
            old.on_replaced()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is a plain weight, until its model's next call."""
        if not isinstance(self, nn.Parameter):
            return self.detach().clone().__reduce_ex__(protocol)
        values = self.stored.original.clone() if self.stored.is_offloaded else self.detach().clone()
        return nn.Parameter, (values, self.requires_grad)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return self.detach().clone()
        return self.parameter(self.stored.like(self.stored.original.clone(), self.device), self.requires_grad)

    def _is_whole(self) -> bool:
        original = self.stored.original
        return (self.shape, self.stride(), self.dtype) == (original.shape, original.stride(), original.dtype)

    def _within(self, whole: Tensor) -> Tensor:
        return whole.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def _copied(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A model that moves to the GPU never needs room there for its exact weights."""
        # An offloaded weight is written in place, which its copy must not see.
        original = self.stored.original.to(dtype, copy=self.stored.is_offloaded)
        return type(self)(self.stored.like(original, device))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return composed
        if func.is_view and isinstance(first, HostWeight):
            outline = first._within(torch.empty_like(first.stored.original, device="meta"))
            return tree_map(lambda view: type(first)(first.stored, view), func(outline, *args[1:], **kwargs))
        if (
            func is aten._to_copy.default
            and isinstance(first, nn.Parameter)
            and isinstance(first, HostWeight)
        ):
            device = kwargs.get("device") or first.device
            if device.type != "meta":
                return first._copied(torch.empty(0, device=device).device, kwargs.get("dtype") or first.dtype)
        return _run_on_values(func, args, kwargs)


def _run_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wholes: dict[HostValues, Tensor] = {}
    owners: dict[int, HostWeight] = {}

    def unwrap(value: Any) -> Any:
        if not isinstance(value, HostWeight):
            return value
        if (stored := value.stored) not in wholes:
            wholes[stored] = stored.for_matmul() if func in _MATMULS else stored.exact()
        plain = value._within(wholes[stored])
        owners[id(plain)] = value
        return plain

    plain_args, plain_kwargs = tree_map(unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            for written in tree_leaves(named.get(argument.name)):
                if isinstance(written, HostWeight):
                    written.stored.assign(wholes[written.stored])
    return tree_map(lambda value: owners.get(id(value), value), result)


class Offloaded(HostValues):
    """Values that are kept as they are."""

    is_offloaded = True

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.device, self._is_handed_out, self._writes = device, False, 0
        with torch.inference_mode(False), torch.no_grad():
            # Strides are counted from the start of its storage.
            copies = values.is_inference() or values.storage_offset() != 0
            self.original = values.detach().to("cpu", copy=copies).contiguous()

    def assign(self, values: Tensor) -> None:
        """In place, since its memory may be pinned."""
        self._writes += 1  # Within `__torch_dispatch__`, a tensor does not count them itself.
        with torch.inference_mode(False), torch.no_grad():
            self.original.copy_(values)

    def like(self, values: Tensor, device: torch.device) -> "Offloaded":
        return Offloaded(values, device)

    def hand_out(self) -> Tensor:
        self._is_handed_out = True
        return self.original.detach()

    def version(self) -> int:
        """Changes whenever a copy on the GPU may have gone stale."""
        if self._is_handed_out:  # For as long as other code holds it, since a write may leave no trace.
            self._writes += 1
            self._is_handed_out = may_be_shared(self.original)
        return self._writes


class OffloadedWeight(HostWeight):
    """Each use copies it to the GPU. While its block runs, a plain parameter on the GPU takes its place."""

    stored: Offloaded

    def __repr__(self) -> str:  # type: ignore[override]
        return f"offloaded from {self.device}: {self._within(self.stored.original)!r}"

    def _copied(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if device.type == "cpu" and device != self.device:
            return self.stored.original.to(dtype, copy=True)
        return super()._copied(device, dtype)
