"""Stride-1 convolution as a matmul over shifted tiles, with the residual and the next norm's moments
in its epilogue. Tiles come through Hopper's TMA, which supplies the zero padding."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, tiles_of
from surestep.kernels.moments import MOMENT_PADDING, empty_moments


class Tiling(NamedTuple):
    height: int
    width: int
    channels: int
    depth: int
    warps: int
    stages: int


def square_tiling(in_channels: int) -> Tiling:
    return Tiling(16, 16, 128, 32, 8, 6) if in_channels % 64 else Tiling(16, 16, 128, 64, 8, 4)


@Kernel
def conv_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    residual: tl.tensor_descriptor,
    bias: tl.tensor,
    scale: tl.tensor,
    moments: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    in_channels: tl.int32,
    channels: tl.int32,
    taps_deep: tl.int32,
    taps_high: tl.int32,
    taps_wide: tl.int32,
    top: tl.int32,
    left: tl.int32,
    phase: tl.int32,
    phases: tl.int32,
    has_bias: tl.int32,
    has_scale: tl.int32,
    has_residual: tl.int32,
    SPANS_SAMPLES: tl.constexpr,
    SCALES_FILTERS: tl.constexpr,
    TAKES_MOMENTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    PIXELS: tl.constexpr = HEIGHT * WIDTH
    channel_blocks = tl.cdiv(channels, CHANNELS)
    tiles_high, tiles_wide = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    first_channel = tl.program_id(0) % channel_blocks * CHANNELS
    tile = tl.program_id(0) // channel_blocks
    sample = tile // (tiles_high * tiles_wide)
    if HEIGHT == 1:
        # Rows are frames. Neighbours in time run together, so that each is read from memory once.
        tile_y, tile_x = tile % tiles_high, tile // tiles_high % tiles_wide
    else:
        tile_y, tile_x = tile // tiles_wide % tiles_high, tile % tiles_wide
    y, x_ = tile_y * HEIGHT, tile_x * WIDTH

    # Channels are the matmul's rows: each channel's pixels then lie within four threads, cheap to sum.
    total = tl.zeros((CHANNELS, PIXELS), tl.float32)
    tap_y, tap_x, depth = 0, 0, 0
    tap_z = 0
    for _ in range(taps_deep * taps_high * taps_wide * tl.cdiv(in_channels, DEPTH)):
        pixels = x.load([sample + tap_z, y + tap_y - top, x_ + tap_x - left, depth]).reshape(PIXELS, DEPTH)
        tap = (tap_z * taps_high + tap_y) * taps_wide + tap_x
        taps = weight.load([first_channel, tap * in_channels + depth])
        total = tl.dot(taps, pixels.T, total)
        depth += DEPTH
        tap_x += (depth >= in_channels).to(tl.int32)
        depth = tl.where(depth >= in_channels, 0, depth)
        tap_y += (tap_x == taps_wide).to(tl.int32)
        tap_x = tl.where(tap_x == taps_wide, 0, tap_x)
        if SPANS_SAMPLES:
            tap_z += (tap_y == taps_high).to(tl.int32)
            tap_y = tl.where(tap_y == taps_high, 0, tap_y)

    channel = first_channel + tl.arange(0, CHANNELS)
    exists = channel < channels
    if SCALES_FILTERS:
        total *= tl.load(scale + channel, exists, 0.0)[:, None]
    total += tl.load(bias + channel, exists & (has_bias > 0), 0.0).to(tl.float32)[:, None]
    if HEIGHT == 1:
        total *= tl.load(scale + sample * height + y, has_scale > 0, 1.0)
    if has_residual:
        total += residual.load([sample, y, x_, first_channel]).reshape(PIXELS, CHANNELS).T.to(tl.float32)
    out.store([sample, y, x_, first_channel], total.to(out.dtype).T.reshape(1, HEIGHT, WIDTH, CHANNELS))

    if TAKES_MOMENTS:
        rows, columns = tl.minimum(height - y, HEIGHT), tl.minimum(width - x_, WIDTH)
        count = (rows * columns).to(tl.float32)
        if rows * columns == PIXELS:
            mean = tl.sum(total, 1) / count
            deviation = total - mean[:, None]
            squares = tl.sum(deviation * deviation, 1)
        else:
            pixel = tl.arange(0, PIXELS)[None, :]
            live = (pixel // WIDTH < rows) & (pixel % WIDTH < columns)
            mean = tl.sum(tl.where(live, total, 0.0), 1) / count
            deviation = tl.where(live, total - mean[:, None], 0.0)
            squares = tl.sum(deviation * deviation, 1)
        record = ((sample * tiles_high + tile_y).to(tl.int64) * tiles_wide + tile_x) * phases + phase
        moments += record * (channels + PADDING) * 2
        tl.store(moments + channel * 2, mean, exists)
        tl.store(moments + channel * 2 + 1, squares, exists)
        tl.store(moments + channels * 2, count)


def moments_for(x: Tensor, channels: int, tiling: Tiling, phases: int = 1) -> Tensor:
    """Room for the moments that `phases` launches over `x` will write."""
    return empty_moments(x.shape[0], _count_tiles(x, tiling) * phases, channels, x.device)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    out: Tensor,
    moments: Tensor | None,
    tiling: Tiling,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    phase: tuple[int, int] = (0, 1),
) -> None:
    """Write `conv(x, weight, bias) × scale + residual` to `out`, and its moments if there is room for them.

    Channels come last in every tensor. `padding` is above and to the left. `scale` is fp32. With tiles one
    row high it has a factor for each row of each sample, and otherwise one for each filter, which spares the
    bias. Where several launches fill one image, `phase` is this one's number and their count. A weight with a
    fifth axis also spans samples, which are then frames: `x` has more of them than `out`.
    """
    samples, height, width, channels = out.shape
    spans_samples = weight.dim() == 5
    taps_deep, taps_high, taps_wide, in_channels = (1, *weight.shape[1:])[-4:]
    tile = (1, tiling.height, tiling.width)
    spare = out if moments is None else moments
    out_tiles = tiles_of(out, (*tile, tiling.channels))
    conv_kernel(
        x.device,
        samples * _count_tiles(out, tiling) * ceil_div(channels, tiling.channels),
        (
            tiles_of(x, (*tile, tiling.depth)),
            tiles_of(weight.view(channels, -1), (tiling.channels, tiling.depth)),
            out_tiles,
            out_tiles if residual is None else tiles_of(residual, (*tile, tiling.channels)),
            out if bias is None else bias,
            spare if scale is None else scale,
            spare,
        ),
        (
            *(height, width, in_channels, channels, taps_deep, taps_high, taps_wide, *padding, *phase),
            *given(bias, scale, residual),
        ),
        (
            spans_samples,
            scale is not None and tiling.height > 1,
            moments is not None,
            *tiling[:4],
            MOMENT_PADDING,
        ),
        tiling.warps,
        tiling.stages,
    )


def _count_tiles(x: Tensor, tiling: Tiling) -> int:
    return ceil_div(x.shape[1], tiling.height) * ceil_div(x.shape[2], tiling.width)
