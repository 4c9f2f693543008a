"""Convolutions and norms over clips, which are [clips, frames, height, width, channels]."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import kernels_for, own_products, require
from surestep.ops.norms import check_finish, dense, finish

# cuDNN's fast kernels count in 32 bits.
_MOST_ELEMENTS = 2**31 - 1
_WIDEST_PIXEL = 8192
# cuDNN has no kernel for Hopper at Wan's 96 channels, and is faster than ours on wide layers.
_OWN_CHANNELS = range(96, 129, 8)
_TILING, _SHALLOW_TILING = (16, 16, 128, 64, 8, 4), (16, 16, 128, 32, 8, 6)


class Clip(NamedTuple):
    """Contiguous values, and perhaps the GroupNorm moments of their frames."""

    values: Tensor
    moments: Tensor | None = None


def conv_over_clip(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    frame_stride: int = 1,
) -> Clip:
    """`conv3d(x) + residual`. Frames keep their size, and no frame is added before or after."""
    channels, depth, taps, high, wide = weight.shape
    require(x.shape[4] == depth and x.shape[1] >= taps, "the convolution does not fit the clip")
    is_ours = (high, wide, frame_stride) == (3, 3, 1) and channels in _OWN_CHANNELS and depth % 32 == 0
    clips = [clip for clip in (x, residual) if clip is not None]
    is_ours = is_ours and all(map(Tensor.is_contiguous, clips)) and own_products(*clips, weight)
    if is_ours and (kernels := kernels_for(x, weight, bias, residual)):
        return _own_conv(kernels, x, weight, bias, residual)
    out = _library_conv(x, weight, frame_stride)
    values, moments = finish(out.flatten(0, 1), bias, None if residual is None else residual.flatten(0, 1))
    return Clip(values.view(out.shape), moments)


def _own_conv(kernels: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Clip:
    channels, depth, taps = weight.shape[:3]
    out = x.new_empty((len(x), x.shape[1] - taps + 1, *x.shape[2:4], channels))
    check_finish(out.flatten(0, 1).shape, bias, None if residual is None else residual.flatten(0, 1), None)
    tiling = kernels.conv.Tiling(*(_SHALLOW_TILING if depth % 64 else _TILING))
    moments = kernels.conv.moments_for(out.flatten(0, 1), channels, tiling)
    filters = weight.permute(0, 2, 3, 4, 1).contiguous()
    for clip, record in enumerate(moments.chunk(len(x))):
        added = None if residual is None else residual[clip]
        kernels.conv.conv(x[clip], filters, dense(bias), (1, 1), out[clip], record, tiling, added)
    return Clip(out, kernels.moments.coarsen(moments))


def _library_conv(x: Tensor, weight: Tensor, frame_stride: int) -> Tensor:
    channels, _, taps, high, wide = weight.shape
    clips, frames, height, width, depth = x.shape
    step = max(1, _MOST_ELEMENTS // (clips * height * width * max(depth, channels)) - taps + 1)
    step = max(1, step // frame_stride) * frame_stride
    pieces = [
        F.conv3d(
            x[:, start : start + step + taps - 1].permute(0, 4, 1, 2, 3),
            weight,
            stride=(frame_stride, 1, 1),
            padding=(0, high // 2, wide // 2),
        ).permute(0, 2, 3, 4, 1)
        for start in range(0, max(1, frames - taps + 1), step)
    ]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).contiguous()


def pixel_norm(x: Tensor, bias: Tensor | None, gamma: Tensor, length: float, silu: bool, out: Tensor) -> None:
    """Scale each pixel of `x + bias` to `length`, multiply by `gamma`, and write it or its SiLU to `out`."""
    channels = x.shape[-1]
    require(gamma.shape == (channels,), "the norm has other channels")
    require(bias is None or bias.shape == (channels,), "the bias does not fit the channels")
    require(out.shape == x.shape and out.is_contiguous(), "the output is amiss")
    if channels <= _WIDEST_PIXEL and (kernels := kernels_for(x, bias, gamma, out)):
        kernels.pixel_norm.pixel_norm(x.contiguous(), dense(bias), gamma.contiguous(), length, silu, out)
        return
    wide = torch.promote_types(x.dtype, torch.float32)
    value = x.to(wide) if bias is None else x + bias.to(wide)
    value = F.normalize(value, dim=-1).mul_(gamma.to(wide) * length)
    out.copy_(F.silu(value, inplace=True) if silu else value)
