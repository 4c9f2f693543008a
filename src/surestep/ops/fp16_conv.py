"""An fp32 convolution on fp16 operands, for where TF32 is allowed.

fp16 has TF32's mantissa and twice its speed. Only its range is smaller, so powers of two scale each input
channel and each filter, which rounds nothing. The input comes from a norm, whose weights bound it. The sums,
the residual and the output stay in fp32. cuDNN would round its output too, so this takes our own kernel.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, has_tma, is_tf32_in_fp16, kernels, shape_error
from surestep.ops.norms import check_finish, finish
from surestep.ops.op import op
from surestep.ops.values import FeatureMap, dense

# Fewer would leave most of a tile empty.
_MIN_CHANNELS = 96
_EXPONENT_BITS = 0x7F800000
# A filter's largest weight lands between 2¹⁴ and 2¹⁵. The limits keep every factor and product within fp32.
_PEAK_TO_SCALE, _LEAST_SCALE, _MAX_GAIN = 2.0**-14, 2.0**-120, 2.0**40


class Gained(NamedTuple):
    """A norm's fp32 result times `gains`, one for each channel, in fp16."""

    values: Tensor
    gains: Tensor


def fp16_gains(weight: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor | None:
    """If a 3×3 convolution with `weight` takes fp16, the gains for the norm that it reads."""
    if not is_tf32_in_fp16() or weight.dtype != torch.float32 or not takes_fp16(weight, gamma, beta):
        return None
    size = _power_of_two_below(gamma)
    if beta is not None:
        size = torch.maximum(size, _power_of_two_below(beta))
    return size.clamp_(1 / _MAX_GAIN, _MAX_GAIN).reciprocal_()


def takes_fp16(weight: Tensor, *others: Tensor | None) -> bool:
    return _fills_tiles(*weight.shape[:2]) and has_tma(weight.device) and has_kernels(weight, *others)


def fp16_conv(
    x: Gained, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> FeatureMap:
    """As `conv` with a 3×3 filter for images, and as `conv_over_clip` for clips, which get no moments."""
    values, gains = x
    channels, depth = weight.shape[:2]
    if weight.dim() != values.dim() or weight.shape[1:2] + weight.shape[-2:] != (values.shape[-1], 3, 3):
        taps = weight.shape[2:3] * (values.dim() - 4)
        raise shape_error("fp16_conv", "weight", weight, (channels, values.shape[-1], *taps, 3, 3))
    if gains.shape != (depth,):
        raise shape_error("fp16_conv", "gains", gains, (depth,))
    shape = (*values.shape[:-1], channels)
    if weight.dim() == 5:
        if shape[1] < weight.shape[2]:
            raise ValueError(f"fp16_conv needs at least {weight.shape[2]} frames, got {shape[1]}")
        shape = (shape[0], shape[1] - weight.shape[2] + 1, *shape[2:])
    check_finish(shape[-4:], bias, None, None)
    if residual is not None and residual.shape != shape:
        raise shape_error("fp16_conv", "residual", residual, shape)
    # Made anew for each call, since a copy that is kept could go stale.
    scales, filters = _fp16_filters(weight.movedim(1, -1).contiguous(), gains.contiguous())
    return _fp16_conv(values.contiguous(), filters, scales, dense(bias), dense(residual))


@op(weight=(8,))
def _fp16_filters(weight: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """A scale for each filter, and `weight / gains / scales`. Input channels come last."""
    rows = (weight / gains).flatten(1)
    scales = (_power_of_two_below(rows.abs().amax(1)) * _PEAK_TO_SCALE).clamp_(min=_LEAST_SCALE)
    return scales, (rows / scales[:, None]).half().view(weight.shape)


@_fp16_filters.implementation("the kernel that rounds filters to fp16", has_kernels)
def _triton_fp16_filters(weight: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    out, scales = weight.new_empty(weight.shape, dtype=torch.float16), weight.new_empty(len(weight))
    kernels().fp16_filters.fp16_filters(weight, gains, _PEAK_TO_SCALE, _LEAST_SCALE, out, scales)
    return scales, out


def _sizes(x: Tensor, weight: Tensor, *_: object) -> dict[str, tuple[int, ...]]:
    if x.dim() == 4:
        return {"x": (2, 3, 5), "residual": (2, 3, 5)}
    return {"x": (2, min(x.shape[1], weight.shape[1] + 1), 3, 5), "residual": (2, 2, 3, 5)}


@op(sizes_of=_sizes)
def _fp16_conv(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, residual: Tensor | None
) -> FeatureMap:
    convolve, padding = (F.conv2d, (1, 1)) if x.dim() == 4 else (F.conv3d, (0, 1, 1))
    out = convolve(x.float().movedim(-1, 1), weight.float().movedim(-1, 1), padding=padding)
    out = out.movedim(1, -1).contiguous().mul_(scales)
    values, moments = finish(out.flatten(0, -4), bias, None if residual is None else residual.flatten(0, -4))
    return FeatureMap(values.view(out.shape), moments)


def _suits_kernel(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, residual: Tensor | None
) -> bool:
    is_aligned = not any(each.data_ptr() % 16 for each in (x, weight, residual) if each is not None)
    fits = _fills_tiles(len(weight), x.shape[-1]) and is_aligned and has_tma(x.device)
    return fits and has_kernels(x, weight) and has_kernels(scales, bias, residual)


@_fp16_conv.implementation("the kernel for an fp32 convolution on fp16 operands", _suits_kernel)
def _triton_fp16_conv(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, residual: Tensor | None
) -> FeatureMap:
    conv, channels = kernels().conv, len(weight)
    tiling = conv.square_tiling(x.shape[-1])
    if x.dim() == 4:
        out, moments = scales.new_empty((*x.shape[:3], channels)), conv.moments_for(x, channels, tiling)
        conv.conv(x, weight, bias, (1, 1), out, moments, tiling, residual, scales)
        return FeatureMap(out, kernels().moments.coarsen(moments))
    out = scales.new_empty((len(x), x.shape[1] - weight.shape[1] + 1, *x.shape[2:4], channels))
    if kernels().paired_conv.serves(weight):
        kernels().paired_conv.conv(x, weight, bias, 1, out, residual, scales)
        return FeatureMap(out)
    for clip in range(len(x)):
        added = None if residual is None else residual[clip]
        conv.conv(x[clip], weight, bias, (1, 1), out[clip], None, tiling, added, scales)
    return FeatureMap(out)


def _fills_tiles(channels: int, depth: int) -> bool:
    return channels >= _MIN_CHANNELS and channels % 8 == 0 and depth % 32 == 0


def _power_of_two_below(x: Tensor) -> Tensor:
    """The largest that does not exceed the magnitude."""
    return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
