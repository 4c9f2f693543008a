"""Tensors in FP8 with a scale for each row, and their matmuls."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import HALVES, has_kernels, kernels, shape_error, why_no_kernels
from surestep.ops.forms import MATMUL
from surestep.ops.op import failures, op
from surestep.ops.values import FP8, Format, Quantized, dense
from surestep.utils import torch_private

_MAX_CHANNELS = 16384
_MATMUL = "PyTorch's FP8 matmul"


def quantize(x: Tensor | None, raw: Tensor | None = None, out_format: Format = FP8) -> Quantized:
    """The channels of `x`, followed by the GELU (by tanh) of those of `raw`."""
    parts = [part for part in (x, raw) if part is not None]
    if parts[0].shape[:-1] != parts[-1].shape[:-1]:
        raise shape_error("quantize", "raw", parts[-1], (*parts[0].shape[:-1], parts[-1].shape[-1]))
    out = Quantized.empty((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), parts[0], out_format)
    rows = (None if part is None else part.flatten(0, -2) for part in (x, raw))
    _quantize(out.flatten(0, len(out.shape) - 2), *rows)
    return out


@op(out=(19,), x=(19,), raw=(19,), writes="out")
def _quantize(out: Quantized, x: Tensor | None, raw: Tensor | None) -> None:
    parts = (x, None if raw is None else F.gelu(raw, approximate="tanh"))
    quantize_into(out, torch.cat([part for part in parts if part is not None], -1))


def _suits_kernel(out: Quantized, x: Tensor | None, raw: Tensor | None) -> bool:
    parts = [part for part in (x, raw) if part is not None]
    return all(part.shape[-1] <= _MAX_CHANNELS for part in parts) and has_kernels(*parts)


@_quantize.implementation("the kernel that quantizes rows", _suits_kernel)
def _triton_quantize(out: Quantized, x: Tensor | None, raw: Tensor | None) -> None:
    kernels().quantize.quantize(dense(x), dense(raw), out.values, out.scales)


def quantize_into(out: Quantized, x: Tensor) -> Quantized:
    """By PyTorch's operations, which every GPU has."""
    peaks, largest = torch.linalg.vector_norm(x, torch.inf, -1).float(), out.format.largest
    out.scales.copy_(peaks.clamp_(min=1e-30) / largest)
    out.values.copy_((x / out.scales[..., None]).clamp_(-largest, largest))
    return out


def quantize_images(x: Tensor, frames: int, out_format: Format = FP8) -> Quantized:
    """With one scale for each run of `frames` samples."""
    clips = x.reshape(len(x) // frames, -1)
    out = quantize_into(Quantized.empty(clips.shape, x, out_format), clips)
    return Quantized(out.values.view(x.shape), out.scales.repeat_interleave(frames).view(-1, 1, 1), x.dtype)


def matmul(
    x: Tensor | Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """`linear`. `out` is [rows, channels]."""
    rows = (x if isinstance(x, Quantized) else quantize(x)).flatten(0, len(x.shape) - 2)
    result = _matmul(rows, weight, bias, out if out is not None and out.is_contiguous() else None)
    if out is not None and result is not out:
        result = out.copy_(result)
    return result.view(*x.shape[:-1], -1)


@op(**MATMUL, writes="out")
def _matmul(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
    result = (x.values.float() @ weight.values.float().T) * x.scales[:, None] * weight.scales
    result = result if bias is None else result + bias
    return result.to(x.dtype) if out is None else out.copy_(result)


@cache
def has_scaled_mm(device: torch.device) -> bool:
    is_there = device.type == "cuda" and torch_private.scaled_mm is not None
    return is_there and torch.cuda.get_device_capability(device) >= (8, 9)


@_matmul.implementation(_MATMUL, lambda x, *_: has_scaled_mm(x.values.device))
def _scaled_mm(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor | None) -> Tensor:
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
