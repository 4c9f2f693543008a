"""A quantized weight in a form that torch.compile can follow. It stands in for the real one during a call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops import traced
from surestep.utils.torch_private import make_wrapper_subclass, subclasses_ignored, tree_map


class TracedWeight(Tensor):
    """With the weight's shape and dtype. A linear layer multiplies in 8 bits, and other code dequantizes."""

    # Not `values`, which is a method of tensors.
    codes: Tensor
    scales: Tensor

    @staticmethod
    def __new__(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Any:
        return make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scales = codes, scales

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "TracedWeight":
        return TracedWeight(inner["codes"], inner["scales"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedWeight({self.codes!r}, {self.scales!r}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and _is_plain_call(*args):
            return traced.quantized_linear(args[0], args[1].codes, args[1].scales, args[2])
        with subclasses_ignored():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scales, args[0].dtype)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"a block has called {func} on a quantized weight")
        args, kwargs = tree_map(_dequantized, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_plain_call(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not isinstance(weight, TracedWeight) or isinstance(x, TracedWeight):
        return False
    is_cast = torch.is_autocast_enabled(x.device.type)
    return x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype) and not is_cast


def _dequantized(value: Any) -> Any:
    return (
        traced.dequantize(value.codes, value.scales, value.dtype)
        if isinstance(value, TracedWeight)
        else value
    )
