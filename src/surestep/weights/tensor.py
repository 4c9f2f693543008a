"""A weight that its device holds only in 8 bits, while its exact values wait in the host's memory.

To everything else it is the tensor that it was. A read gives the exact values, and a write changes them and
their 8-bit form, so no way of changing a weight goes unseen. Only matmuls take the rounded values.
A convolution's 8-bit form has a row for each filter, with the channels last.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from surestep.ops import Format, Quantized
from surestep.utils.interrupts import run_to_completion
from surestep.utils.torch_private import make_wrapper_subclass, no_torch_function, tree_leaves, tree_map
from surestep.weights import transfer

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)
_serials = count()


class Stored:
    """What a weight and its views share."""

    def __init__(self, values: Tensor, device: torch.device, weight_format: Format) -> None:
        self.device, self.format = device, weight_format
        self._quantized: Any = None
        self.assign(values)

    def assign(self, values: Tensor) -> None:
        """Into the same 8-bit buffers, which a graph may be reading."""
        self._seen = -1  # First, so that no interrupt leaves an old 8-bit form in use.
        with torch.inference_mode(False), torch.no_grad():
            self.original = transfer.to_host(values.detach())
        if self.device.type != "cpu":  # A model that only waits on the host needs no 8-bit form.
            self._round(values)

    @property
    def quantized(self) -> Quantized:
        if self._seen != self.original._version:  # A `state_dict` hands the original out.
            self._round(self.original)
        return self._quantized

    @property
    def identity(self) -> tuple[int, ...]:
        """Changes whenever a graph would go on reading the wrong numbers."""
        return -1 if self._quantized is None else self._serial, self._seen, self.original._version

    def move_into(self, place: Quantized) -> None:
        self._serial, self._quantized = next(_serials), place

    def exact(self) -> Tensor:
        return self.original.to(self.device, copy=True)

    def rounded(self) -> Tensor:
        shape = self.original.movedim(1, -1).shape
        return self.quantized.dequantize().view(shape).movedim(-1, 1)

    def _round(self, values: Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if self._quantized is None:
                self.move_into(transfer.allocate(values, self.device, self.format))
            transfer.quantize_weight(self._quantized, values)
        self._seen = self.original._version


class QuantizedWeight(Tensor):
    __torch_function__ = no_torch_function
    stored: Stored

    @staticmethod
    def __new__(cls, stored: Stored, like: Tensor | None = None) -> "QuantizedWeight":
        """`like` has the shape and strides of a view."""
        like = stored.original if like is None else like
        with torch.inference_mode(False):
            layout = like.shape, like.stride(), like.storage_offset() * (like is not stored.original)
            self = make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=stored.device)
        self.stored = stored
        return self

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not (isinstance(values, QuantizedWeight) and values._is_whole()):
            exact = values.clone() if isinstance(values, QuantizedWeight) else values
            values = QuantizedWeight(Stored(exact, values.device, self.stored.format))

        def rebind() -> None:
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
            self.stored = values.stored

        run_to_completion(rebind)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"stored in {self.stored.format.name}: {self.detach().clone()!r}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is a plain weight, until its model's next call."""
        values = self.detach().clone()
        return (
            (nn.Parameter, (values, self.requires_grad))
            if isinstance(self, nn.Parameter)
            else values.__reduce_ex__(protocol)
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return self.detach().clone()
        return as_parameter(
            Stored(self.stored.original.clone(), self.device, self.stored.format), self.requires_grad
        )

    def _is_whole(self) -> bool:
        original = self.stored.original
        return (self.shape, self.stride(), self.dtype) == (original.shape, original.stride(), original.dtype)

    def _within(self, whole: Tensor) -> Tensor:
        return whole.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return composed
        if func.is_view and isinstance(first, QuantizedWeight):
            outline = first._within(torch.empty_like(first.stored.original, device="meta"))
            return tree_map(
                lambda view: QuantizedWeight(first.stored, view), func(outline, *args[1:], **kwargs)
            )
        if (
            func is aten._to_copy.default
            and isinstance(first, nn.Parameter)
            and isinstance(first, QuantizedWeight)
        ):
            device = kwargs.get("device") or first.device
            if device.type != "meta":  # A model that moves to the GPU never needs room for 16 bits.
                original = first.stored.original.to(kwargs.get("dtype") or first.dtype)
                return QuantizedWeight(
                    Stored(original, torch.empty(0, device=device).device, first.stored.format)
                )
        return _run_on_values(func, args, kwargs)


def _run_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wholes: dict[Stored, Tensor] = {}
    owners: dict[int, QuantizedWeight] = {}

    def unwrap(value: Any) -> Any:
        if not isinstance(value, QuantizedWeight):
            return value
        if (stored := value.stored) not in wholes:
            wholes[stored] = stored.rounded().contiguous() if func in _MATMULS else stored.exact()
        plain = value._within(wholes[stored])
        owners[id(plain)] = value
        return plain

    plain_args, plain_kwargs = tree_map(unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            for written in tree_leaves(named.get(argument.name)):
                if isinstance(written, QuantizedWeight):
                    written.stored.assign(wholes[written.stored])
    return tree_map(lambda value: owners.get(id(value), value), result)


def as_parameter(stored: Stored, requires_grad: bool) -> QuantizedWeight:
    return nn.Parameter(QuantizedWeight(stored), requires_grad)  # type: ignore[return-value]


def join(weights: Sequence[QuantizedWeight]) -> None:
    """Lay their 8-bit forms end to end, so that one matmul serves them all."""
    parts = [weight.stored.quantized for weight in weights]
    if joined(parts) is None and len({part.format for part in parts}) == 1:
        values = torch.cat([part.values.view(torch.uint8) for part in parts])
        whole = Quantized(
            values.view(parts[0].values.dtype), torch.cat([part.scales for part in parts]), parts[0].dtype
        )
        for weight, place in zip(weights, whole.chunk(len(parts)), strict=True):
            weight.stored.move_into(place)


def joined(parts: Sequence[Quantized]) -> Quantized | None:
    first, rows = parts[0], len(parts[0])
    scales = first.scales._base
    if scales is None or len(scales) != rows * len(parts):
        return None
    for index, part in enumerate(parts):
        if part.scales._base is not scales or part.scales.storage_offset() != index * rows:
            return None
    depth = first.shape[1]
    return Quantized(first.values.as_strided((len(scales), depth), (depth, 1)), scales, first.dtype)
