"""Matmuls in INT8. Both operands are rotated alike, which leaves their product as it was."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import HALVES, has_tma, kernels, shape_error, why_no_kernels
from surestep.ops.op import failures, op
from surestep.ops.quantizing import quantized_rows
from surestep.ops.values import INT8, Quantized, dense

_KERNEL = "the kernel for a matmul in INT8"
_TMA_KERNEL = "the TMA kernel for a matmul in INT8"
# A longer sum could overflow 32 bits.
_MAX_DEPTH = 2**31 // 127**2


def matmul(
    x: Tensor | Quantized,
    weight: Quantized,
    bias: Tensor | None,
    out: Tensor | None = None,
    *,
    gates: bool = False,
    few_rows: bool = False,
) -> Tensor:
    """`linear`, or with `gates` `geglu`. `out` is [rows, channels], perhaps some columns of a wider one."""
    rows = quantized_rows(x, weight)
    shape = len(rows), len(weight) // 2 if gates else len(weight)
    if gates and len(weight) % 2:
        raise ValueError(f"geglu needs a weight with an even number of rows, got {len(weight)}")
    if bias is not None and bias.shape != (len(weight),):
        raise shape_error("a matmul", "bias", bias, (len(weight),))
    if out is not None and out.shape != shape:
        raise shape_error("a matmul", "out", out, shape)
    out = rows.new_empty(shape) if out is None else out
    _matmul(rows, weight, bias, out, gates, few_rows)
    return out.view(*x.shape[:-1], shape[1])


def _sizes(
    x: Any, weight: Any, bias: Any, out: Any, gates: bool, few_rows: bool
) -> dict[str, tuple[int, ...]]:
    """Past one tile each way. The depth stays, since it chooses the kernel's variant."""
    rows, outputs = 19 if few_rows else 259, 160
    return {"x": (rows,), "weight": (outputs,), "bias": (outputs,), "out": (rows, outputs // (1 + gates))}


@op(sizes_of=_sizes, writes="out")
def _matmul(
    x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor, gates: bool, few_rows: bool
) -> None:
    result = (x.values.float() @ weight.values.float().T) * weight.scales * x.scales[:, None]
    result = result if bias is None else result + bias
    if gates:
        value, gate = result.chunk(2, 1)
        result = value * F.gelu(gate)
    out.copy_(result)


def _suits_kernel(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor, *_: bool) -> bool:
    device, depth = out.device, x.shape[1]
    if depth % INT8.alignment or depth > _MAX_DEPTH or not out.numel() or out.stride(1) != 1:
        return False
    is_here = all(each is None or each.device == device for each in (x.values, weight.values, bias))
    return is_here and out.dtype in HALVES and not why_no_kernels(device)


def _suits_tma_kernel(
    x: Quantized, weight: Quantized, bias: Any, out: Tensor, gates: bool, few_rows: bool
) -> bool:
    if gates or few_rows or not has_tma(out.device) or (x.values.data_ptr() | weight.values.data_ptr()) % 16:
        return False
    return _suits_kernel(x, weight, bias, out)


@_matmul.implementation(_TMA_KERNEL, _suits_tma_kernel)
def _triton_tma_matmul(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor, *_: bool) -> None:
    _launch(x, weight, bias, out, by_tma=True)


@_matmul.implementation(_KERNEL, _suits_kernel)
def _triton_matmul(
    x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor, gates: bool, few_rows: bool
) -> None:
    _launch(x, weight, bias, out, gates=gates, few_rows=few_rows)


def _launch(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor, **how: bool) -> None:
    operands = map(dense, (x.values, x.scales, weight.values, weight.scales, bias))
    kernels().int8_matmul.matmul(*operands, out, **how)


def has_int8_matmuls(device: torch.device, dtype: torch.dtype) -> bool:
    is_usable = device.type == "cuda" and (_KERNEL, device) not in failures
    return dtype in HALVES and is_usable and not why_no_kernels(device)
