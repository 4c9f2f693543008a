"""Convolutions over pictures and over frames. Weights have PyTorch's shapes, in any layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import are_pictures_small, kernels_for, own_products, require
from surestep.ops.norms import Picture, check_finish, dense, finish

# Our kernel wins where saving passes over the picture matters most. cuDNN is faster on wider layers.
_WIDEST_PICTURE, _WIDEST_CLIP = 512, 1024
_PICTURE_TILING = (16, 16, 128, 64, 8, 4)
_NARROW_CLIP_TILING, _CLIP_TILING = (1, 128, 128, 64, 4, 3), (1, 256, 128, 64, 8, 4)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, ...] = (1, 1),
    padding: tuple[int, ...] = (1, 1),
    residual: Tensor | None = None,
) -> Picture:
    """`conv2d(x) + residual`."""
    is_ours = _suits_pictures(weight) and (weight.shape[2:], stride, padding) == ((3, 3), (1, 1), (1, 1))
    if is_ours and (kernels := _own_kernels(x, weight, bias, residual)):
        check_finish((*x.shape[:3], weight.shape[0]), bias, residual, None)
        out, moments = _own_conv(kernels, x, weight, bias, (1, 1), _PICTURE_TILING, residual, None)
        return Picture(out, kernels.moments.coarsen(moments))
    if bias_is_free(x) or weight.shape[0] % 8:  # Such few channels are a model's output: no norm follows.
        return finish(_library_conv(x, weight, bias, stride, padding), None, residual)
    return finish(_library_conv(x, weight, None, stride, padding), bias, residual)


def bias_is_free(x: Tensor) -> bool:
    """Whether PyTorch adds a bias within the convolution. After cuDNN it takes a pass of its own."""
    return not x.is_cuda and not kernels_for(x)


def conv_over_frames(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    frames: int,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Picture:
    """`conv3d(x) × scale + residual` for a (3, 1, 1) filter, over each run of `frames` samples."""
    samples, height, width, depth = x.shape
    shape = (samples, height, width, weight.shape[0])
    clips = x.reshape(samples // frames, frames, height * width, depth)
    weight = weight.squeeze(4)
    if weight.shape[0] <= _WIDEST_CLIP and (kernels := _own_kernels(clips, weight, bias, residual)):
        check_finish(shape, bias, residual, scale)
        if residual is not None:
            residual = residual.reshape(*clips.shape[:3], -1)
        tiling = _NARROW_CLIP_TILING if weight.shape[0] <= 128 else _CLIP_TILING
        out, moments = _own_conv(kernels, clips, weight, bias, (1, 0), tiling, residual, dense(scale))
        return Picture(
            out.view(shape), kernels.moments.coarsen(moments.view(samples, -1, *moments.shape[2:]))
        )
    return finish(_library_conv(clips, weight, None, (1, 1), (1, 0)).view(shape), bias, residual, scale)


def upsample_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Picture:
    """A 3×3 convolution of `x` doubled by nearest neighbours, at 4/9 of the work.

    Each of the four pixels that a source pixel becomes (its phase) sees only 2×2 source pixels.
    """
    samples, height, width, _ = x.shape
    channels = weight.shape[0]
    if 2 * samples * height * width < channels and not kernels_for(x):  # Deriving filters would cost more.
        return conv(x.repeat_interleave(2, 1).repeat_interleave(2, 2), weight, bias)
    filters = _phase_filters(weight)
    out = x.new_empty((samples, 2 * height, 2 * width, channels))
    if _suits_pictures(weight) and (kernels := _own_kernels(x, weight, bias, None)):
        check_finish(out.shape, bias, None, None)
        tiling = kernels.conv.Tiling(*_PICTURE_TILING)
        moments = kernels.conv.moments_for(x, channels, tiling, phases=4)
        for phase in range(4):
            down, across = divmod(phase, 2)
            place, padding = out[:, down::2, across::2], (1 - down, 1 - across)
            kernels.conv.conv(
                x, filters[phase], dense(bias), padding, place, moments, tiling, phase=(phase, 4)
            )
        return Picture(out, kernels.moments.coarsen(moments))
    early_bias = None
    if bias is not None and bias_is_free(x):
        early_bias, bias = bias.repeat(4), None
    phases = _library_conv(x, filters.flatten(0, 1).permute(0, 3, 1, 2), early_bias, (1, 1), (1, 1))
    if kernels := kernels_for(phases, bias):
        check_finish(out.shape, bias, None, None)
        return Picture(kernels.upsample.weave(phases, dense(bias), out))
    # The lower and right phases look one pixel further, so they are read one row or column on.
    pixel, row = 4 * channels, 4 * channels * (width + 1)
    shape = (samples, height, 2, width, 2, channels)
    woven = phases.as_strided(
        shape, (row * (height + 1), row, row + 2 * channels, pixel, pixel + channels, 1)
    )
    torch.add(woven, 0 if bias is None else bias, out=out.view(shape))
    return Picture(out)


def _phase_filters(weight: Tensor) -> Tensor:
    require(weight.shape[2:] == (3, 3), "the filter is not 3×3")
    if kernels := kernels_for(weight):
        is_dense = weight.is_contiguous(memory_format=torch.channels_last)
        return kernels.upsample.phase_filters(weight if is_dense else weight.contiguous())
    taps = weight.permute(2, 3, 0, 1).to(
        torch.promote_types(weight.dtype, torch.float32), memory_format=torch.contiguous_format
    )
    filters = weight.new_empty((2, 2, weight.shape[0], 2, 2, weight.shape[1]))
    for y, row in enumerate(_merge_taps(taps)):
        for x, merged in enumerate(_merge_taps(row)):
            filters[y // 2, x // 2, :, y % 2, x % 2] = merged
    return filters.flatten(0, 1)


def _merge_taps(taps: Tensor) -> tuple[Tensor, ...]:
    """Along one axis: the first phase's two taps, then the second's."""
    first, middle, last = taps
    return first, middle + last, first + middle, last


def _suits_pictures(weight: Tensor) -> bool:
    if are_pictures_small():  # They do not fill our tiles, and our launch costs the host more than cuDNN's.
        return False
    return weight.shape[0] % 128 == 0 and weight.shape[0] <= _WIDEST_PICTURE and weight.shape[1] % 64 == 0


def _own_kernels(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Any:
    require(x.shape[3] == weight.shape[1], "the convolution has other channels")
    pictures = (x,) if residual is None else (x, residual)
    if weight.shape[0] % 8 or x.shape[3] % 8 or not all(picture.is_contiguous() for picture in pictures):
        return None
    return own_products(*pictures, weight) and kernels_for(x, weight, bias, residual)


def _own_conv(
    kernels: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    tile_shape: tuple[int, ...],
    residual: Tensor | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tiling = kernels.conv.Tiling(*tile_shape)
    out = x.new_empty((*x.shape[:3], weight.shape[0]))
    moments = kernels.conv.moments_for(x, weight.shape[0], tiling)
    filters = weight.permute(0, 2, 3, 1).contiguous()
    kernels.conv.conv(x, filters, dense(bias), padding, out, moments, tiling, residual, scale)
    return out, moments


def _library_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, padding).permute(0, 2, 3, 1).contiguous()
