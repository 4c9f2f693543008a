"""A convolution in FP8, as one matmul whose rows are the pixels of all samples.

Neighbours are gathered under a mask. Square tiles would be half empty on a UNet's inner images.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, tiles_of


class Tiling(NamedTuple):
    pixels: int
    # Two blocks of channels side by side, since a UNet's widths are multiples of 320 and no powers of two.
    channels: int
    more_channels: int
    depth: int
    warps: int
    stages: int


_TILING = Tiling(128, 256, 64, 128, 8, 4)


@triton.jit
def _finish(
    total: tl.tensor,
    pixel_scales: tl.tensor,
    frame_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    first_pixel: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    has_bias: tl.tensor,
    has_residual: tl.tensor,
) -> None:
    channel = first_channel + tl.arange(0, total.shape[1])[None, :]
    total = total * pixel_scales * tl.load(weight_scales + channel, channel < channels, 0.0)
    total = (total + tl.load(bias + channel, (channel < channels) & (has_bias > 0), 0.0)) * frame_scales
    if has_residual:
        total += residual.load([first_pixel, first_channel]).to(tl.float32)
    out.store([first_pixel, first_channel], total.to(out.dtype))


@Kernel
def fp8_conv_kernel(
    weight: tl.tensor_descriptor,
    residual: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    more_weight: tl.tensor_descriptor,
    more_residual: tl.tensor_descriptor,
    more_out: tl.tensor_descriptor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    frame_scale: tl.tensor,
    pixels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    taps_wide: tl.int32,
    has_bias: tl.int32,
    has_frame_scale: tl.int32,
    has_residual: tl.int32,
    in_channels: int,
    channels: int,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    MORE_CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    channel_blocks = tl.cdiv(channels, CHANNELS + MORE_CHANNELS)
    first_channel = tl.program_id(0) % channel_blocks * (CHANNELS + MORE_CHANNELS)
    first_pixel = tl.program_id(0) // channel_blocks * PIXELS
    pixel = first_pixel + tl.arange(0, PIXELS)[:, None]
    y, x_ = pixel // width % height, pixel % width
    # A bit for each tap that falls within the image.
    across = tl.where(taps_wide == 1, 1, tl.where(x_ > 0, 3, 2) + tl.where(x_ < width - 1, 4, 0))
    above, below = tl.where(y > 0, across, 0), tl.where(y < height - 1, across, 0)
    within = tl.where(pixel < pixels, above + (across << taps_wide) + (below << 2 * taps_wide), 0)
    corners = x + (pixel.to(tl.int64) - width - taps_wide // 2) * in_channels
    # One row of taps is contiguous in memory.
    span = taps_wide * in_channels
    gap = (width - taps_wide).to(tl.int64) * in_channels

    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    more = tl.zeros((PIXELS, MORE_CHANNELS), tl.float32)
    for start in range(0, 3 * span, DEPTH):
        place = start + tl.arange(0, DEPTH)[None, :]
        live = (within >> place // in_channels) & 1 != 0
        values = tl.load(corners + (place + place // span * gap), live, 0.0)
        total = tl.dot(values, weight.load([first_channel, start]).T, total)
        more = tl.dot(values, more_weight.load([first_channel + CHANNELS, start]).T, more)

    scales = tl.load(x_scales + pixel // width // height, pixel < pixels, 0.0)
    frame_scales = tl.load(frame_scale + pixel // width, (pixel < pixels) & (has_frame_scale > 0), 1.0)
    terms, flags = (scales, frame_scales, weight_scales, bias), (channels, has_bias, has_residual)
    _finish(total, *terms, residual, out, first_pixel, first_channel, *flags)
    _finish(more, *terms, more_residual, more_out, first_pixel, first_channel + CHANNELS, *flags)


def conv(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    residual: Tensor | None,
    frame_scale: Tensor | None,
) -> None:
    """Write `conv(x, weight, bias) × frame_scale + residual` to `out`, for a filter of 3×3 or 3×1.

    Channels come last, and `weight` is [channels, taps × those of `x`]. There is a scale for each sample and
    for each row of `weight`, and a `frame_scale` for each row of each sample.
    """
    samples, height, width, in_channels = x.shape
    pixels, channels, tiling = samples * height * width, len(weight), _TILING
    results = [image.view(pixels, channels) for image in (out if residual is None else residual, out)]
    tiles = []
    for block in (tiling.channels, tiling.more_channels):
        tiles.append(tiles_of(weight, (block, tiling.depth)))
        tiles.extend(tiles_of(rows, (tiling.pixels, block)) for rows in results)
    fp8_conv_kernel(
        x.device,
        ceil_div(pixels, tiling.pixels) * ceil_div(channels, tiling.channels + tiling.more_channels),
        (
            *tiles,
            x,
            x_scales,
            weight_scales,
            out if bias is None else bias,
            x_scales if frame_scale is None else frame_scale,
        ),
        (pixels, height, width, weight.shape[1] // (3 * in_channels), *given(bias, frame_scale, residual)),
        (in_channels, channels, *tiling[:4]),
        tiling.warps,
        tiling.stages,
    )
