"""Quantized matmuls and attention as custom ops, which torch.compile calls and does not look into.

They choose their way as they run, so one compiled graph serves with 8 bits and without.
"""

from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.attention import attention as untraced_attention
from surestep.ops.backend import HALVES
from surestep.ops.linear import linear
from surestep.ops.op import checking, failures
from surestep.ops.values import Format, Quantized
from surestep.utils.context import set_to

_FEW_ROWS = 16
_checked: set[Hashable] = set()
_formats: ContextVar[Collection[Format]] = ContextVar("surestep_matmul_formats", default=())
matmul_formats = _formats.get


def multiplying_in(formats: Collection[Format]) -> AbstractContextManager[None]:
    """Weights in any other format are dequantized, and their inputs are not rounded."""
    return set_to(_formats, formats)


@torch.library.custom_op("surestep::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    weight, rows = Quantized(values, scales, x.dtype), x.reshape(-1, x.shape[-1])
    is_aligned = not any(side % weight.format.alignment for side in weight.shape)
    # A model may keep some of its layers in fp32, which a GPU's 8-bit matmuls do not write.
    if weight.format in matmul_formats() and is_aligned and len(rows) and (x.is_cpu or x.dtype in HALVES):
        rows, few_rows = rows.contiguous(), len(rows) <= _FEW_ROWS
        # Finding the ops' forms would take longer than launching them.
        layout = weight.shape, bias is None, few_rows, len(rows) == 1, rows.data_ptr() % 16
        key = x.device, x.dtype, values.dtype, layout, len(failures)
        with checking(key not in _checked):
            out = linear(rows, weight, bias, few_rows=few_rows)
        _checked.add(key)
    else:
        out = F.linear(rows, weight.dequantize(), bias)
    return out.view(*x.shape[:-1], len(values))


@quantized_linear.register_fake
def _linear_outline(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], values.shape[0]))


@torch.library.custom_op("surestep::dequantize", mutates_args=())
def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return Quantized(values, scales, dtype).dequantize()


@dequantize.register_fake
def _weight_outline(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


@torch.library.custom_op("surestep::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return untraced_attention(q, k, v, heads).contiguous()


@attention.register_fake
def _attention_outline(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return q.new_empty(q.shape)
