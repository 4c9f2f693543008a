"""Quantize tensors to eight bits, with a scale for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels, shape_error
from surestep.ops.op import op
from surestep.ops.tokens import upcast
from surestep.ops.values import FP8, INT8, Format, Quantized, dense
from surestep.utils import hadamard

_MAX_CHANNELS = 32768


def quantize(x: Tensor | None, raw: Tensor | None = None, out_format: Format = FP8) -> Quantized:
    """The channels of `x`, followed by the GELU (by tanh) of those of `raw`."""
    parts = [part for part in (x, raw) if part is not None]
    if parts[0].shape[:-1] != parts[-1].shape[:-1]:
        raise shape_error("quantize", "raw", parts[-1], (*parts[0].shape[:-1], parts[-1].shape[-1]))
    out = Quantized.empty((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), parts[0], out_format)
    rows = (None if part is None else part.flatten(0, -2) for part in (x, raw))
    _quantize(out.flatten(0, len(out.shape) - 2), *rows)
    return out


def quantized_rows(x: Tensor | Quantized, weight: Quantized) -> Quantized:
    """As [rows, channels], for a matmul with `weight`."""
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"a matmul needs x with {weight.shape[1]} channels, got {list(x.shape)}")
    if not isinstance(x, Quantized):
        x = quantize(x, None, weight.format)
    elif x.format is not weight.format:
        raise ValueError(f"a matmul needs x in {weight.format.name} as its weight is, got {x.format.name}")
    return x.flatten(0, len(x.shape) - 2)


@op(out=(19,), x=(19,), raw=(19,), writes="out")
def _quantize(out: Quantized, x: Tensor | None, raw: Tensor | None) -> None:
    parts = (x, None if raw is None else F.gelu(raw, approximate="tanh"))
    quantize_into(out, torch.cat([part for part in parts if part is not None], -1))


def _suits_kernel(out: Quantized, x: Tensor | None, raw: Tensor | None) -> bool:
    parts, channels = [part for part in (x, raw) if part is not None], out.shape[-1]
    if out.format is INT8 and parts[0].shape[-1] % hadamard.group_size(channels):
        return False
    return channels <= _MAX_CHANNELS and has_kernels(*parts)


@_quantize.implementation("the kernel that quantizes rows", _suits_kernel)
def _triton_quantize(out: Quantized, x: Tensor | None, raw: Tensor | None) -> None:
    kernels().quantize.quantize(dense(x), dense(raw), out.values, out.scales)


def quantize_into(out: Quantized, x: Tensor) -> Quantized:
    """By PyTorch's operations, which every GPU has."""
    is_integer, largest = out.format is INT8, out.format.largest
    x = hadamard.rotate(upcast(x)) if is_integer else x
    out.scales.copy_(torch.linalg.vector_norm(x, torch.inf, -1).float().clamp_(min=1e-30) / largest)
    scaled = (x / out.scales[..., None]).clamp_(-largest, largest)
    out.values.copy_(scaled.round_() if is_integer else scaled)
    return out
