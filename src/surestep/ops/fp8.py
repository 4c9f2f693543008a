"""Matmuls in FP8."""

from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from surestep.ops.backend import HALVES, why_no_kernels
from surestep.ops.forms import MATMUL
from surestep.ops.op import failures, op
from surestep.ops.quantizing import quantize_into, quantized_rows
from surestep.ops.values import FP8, Format, Quantized
from surestep.utils import torch_private

_MATMUL = "PyTorch's FP8 matmul"
# cuBLAS has no kernel with row scales for some deep matmuls of few rows, such as a short prompt's
# (pytorch/ao#4582).
_refused_shapes: set[Hashable] = set()


def quantize_images(x: Tensor, frames: int, out_format: Format = FP8) -> Quantized:
    """With one scale for each run of `frames` samples."""
    clips = x.reshape(len(x) // frames, -1)
    out = quantize_into(Quantized.empty(clips.shape, x, out_format), clips)
    return Quantized(out.values.view(x.shape), out.scales.repeat_interleave(frames).view(-1, 1, 1), x.dtype)


def matmul(
    x: Tensor | Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """`linear`. `out` is [rows, channels]."""
    rows = quantized_rows(x, weight)
    result = _matmul(rows, weight, bias, out if out is not None and out.is_contiguous() else None)
    if out is not None and result is not out:
        result = out.copy_(result)
    return result.view(*x.shape[:-1], -1)


@op(**MATMUL, writes="out")
def _matmul(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return _finish(x.values.float() @ weight.values.float().T, x, weight, bias, out)


def _finish(sums: Tensor, x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
    result = sums.mul_(x.scales[:, None]).mul_(weight.scales)
    result = result if bias is None else result + bias
    return result.to(x.dtype) if out is None else out.copy_(result)


@cache
def has_scaled_mm(device: torch.device) -> bool:
    is_there = device.type == "cuda" and torch_private.scaled_mm is not None
    return is_there and torch.cuda.get_device_capability(device) >= (8, 9)


@_matmul.implementation(_MATMUL, lambda x, *_: has_scaled_mm(x.values.device))
def _scaled_mm(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
    shape = x.values.device, len(x), *weight.shape
    if shape not in _refused_shapes:
        try:
            return _with_row_scales(x, weight, bias, out)
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
            _refused_shapes.add(shape)
    return _scaled_afterwards(x, weight, bias, out)


def _scaled_afterwards(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
    one = x.scales.new_ones(())
    sums = torch_private.scaled_mm(
        x.values.contiguous(), weight.values.T, one, one, None, out_dtype=torch.float32, use_fast_accum=False
    )
    return _finish(sums, x, weight, bias, out)


def _with_row_scales(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
    # With no bias, the CUTLASS kernel writes bf16 bits into an fp16 output (pytorch#187569). It serves Ada,
    # Blackwell and CUDA before 12.9.
    if bias is None and x.dtype == torch.float16:
        bias = _zeros(len(weight), x.values.device)
    scales = x.scales.contiguous()
    return torch_private.scaled_mm(
        x.values.contiguous(),
        weight.values.T,
        (scales.clone() if scales.data_ptr() % 16 else scales)[:, None],
        weight.scales[None],
        bias,
        out_dtype=x.dtype,
        use_fast_accum=True,
        **({} if out is None else {"out": out}),
    )


def has_fp8_matmuls(device: torch.device, dtype: torch.dtype) -> bool:
    """Without our kernels, quantizing would cost more than the matmuls save."""
    is_usable = has_scaled_mm(device) and (_MATMUL, device) not in failures
    return dtype in HALVES and is_usable and not why_no_kernels(device)


@cache
def _zeros(length: int, device: torch.device) -> Tensor:
    """A capture never makes these, since the same call has run before it."""
    with torch.inference_mode(False):
        return torch.zeros(length, dtype=torch.float16, device=device)
