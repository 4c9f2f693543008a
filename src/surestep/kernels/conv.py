"""Stride-1 convolution as a matmul over shifted tiles, with the residual and the next norm's moments
in its epilogue. Tiles come through Hopper's TMA, which supplies the zero padding, or by masked loads."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels import launch
from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, tiles_of
from surestep.kernels.moments import MOMENT_PADDING, empty_moments


class Tiling(NamedTuple):
    height: int
    width: int
    channels: int
    depth: int
    warps: int
    stages: int
    by_tma: bool = True


def square_tiling(in_channels: int) -> Tiling:
    return Tiling(16, 16, 128, 32, 8, 6) if in_channels % 64 else Tiling(16, 16, 128, 64, 8, 4)


def without_tma(tiling: Tiling, device: torch.device) -> Tiling:
    """Three stages, and half the pixels for the 99 KiB of shared memory that GeForce GPUs have."""
    if launch.has_large_shared_memory(device):
        return Tiling(tiling.height, 256 // tiling.height, 128, tiling.depth, 8, 3, by_tma=False)
    return Tiling(min(tiling.height, 8), min(tiling.width, 128), 128, tiling.depth, 4, 3, by_tma=False)


@triton.jit
def _place(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's sample, and its row and column among the tiles."""
    tiles_high, tiles_wide = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    sample = tile // (tiles_high * tiles_wide)
    if HEIGHT == 1:
        # Rows are frames. Neighbours in time run together, so that each is read from memory once.
        tile_y, tile_x = tile % tiles_high, tile // tiles_high % tiles_wide
    else:
        tile_y, tile_x = tile // tiles_wide % tiles_high, tile % tiles_wide
    return sample, tile_y, tile_x


@triton.jit
def _store_moments(
    record: tl.tensor,
    total: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The image has `rows` and `columns` from this tile's corner on."""
    rows, columns = tl.minimum(rows, HEIGHT), tl.minimum(columns, WIDTH)
    count = (rows * columns).to(tl.float32)
    if rows * columns == HEIGHT * WIDTH:
        mean = tl.sum(total, 1) / count
        deviation = total - mean[:, None]
        squares = tl.sum(deviation * deviation, 1)
    else:
        pixel = tl.arange(0, HEIGHT * WIDTH)[None, :]
        live = (pixel // WIDTH < rows) & (pixel % WIDTH < columns)
        mean = tl.sum(tl.where(live, total, 0.0), 1) / count
        deviation = tl.where(live, total - mean[:, None], 0.0)
        squares = tl.sum(deviation * deviation, 1)
    tl.store(record + channel * 2, mean, channel < channels)
    tl.store(record + channel * 2 + 1, squares, channel < channels)
    tl.store(record + channels * 2, count)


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
    first_channel = tl.program_id(0) % channel_blocks * CHANNELS
    sample, tile_y, tile_x = _place(tl.program_id(0) // channel_blocks, height, width, HEIGHT, WIDTH)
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
        tile = (sample * tl.cdiv(height, HEIGHT) + tile_y).to(tl.int64) * tl.cdiv(width, WIDTH) + tile_x
        moments += (tile * phases + phase) * (channels + PADDING) * 2
        _store_moments(moments, total, channel, channels, height - y, width - x_, HEIGHT, WIDTH)


@Kernel
def masked_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    moments: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    in_eighth: tl.int32,
    out_eighth: tl.int32,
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
    in_height: tl.int32,
    in_width: tl.int32,
    out_step: tl.int32,
    TAKES_MOMENTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Channels are given in eights, which tells the compiler that it may move 16 bytes at once."""
    await_inputs(OVERLAP)
    in_channels, channels = in_eighth * 8, out_eighth * 8
    channel_blocks = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)
    sample, tile_y, tile_x = _place(tl.program_id(0) // channel_blocks, height, width, HEIGHT, WIDTH)
    pixel, within = tl.arange(0, HEIGHT * WIDTH)[None, :], tl.arange(0, DEPTH)
    y, x_, exists = tile_y * HEIGHT + pixel // WIDTH, tile_x * WIDTH + pixel % WIDTH, channel < channels

    taps = taps_deep * taps_high * taps_wide
    x += ((sample.to(tl.int64) * in_height + y - top) * in_width + x_ - left) * in_channels + within[:, None]
    weight += tl.minimum(channel, channels - 1)[:, None] * (taps * in_channels) + within[None, :]
    total = tl.zeros((CHANNELS, HEIGHT * WIDTH), tl.float32)
    tap_z, tap_y, tap_x, depth = 0, 0, 0, 0
    for _ in range(taps * tl.cdiv(in_channels, DEPTH)):
        row, column, start = y + tap_y - top, x_ + tap_x - left, depth * DEPTH
        is_inside = (row >= 0) & (row < in_height) & (column >= 0) & (column < in_width)
        shift = (tl.cast(tap_z * in_height + tap_y, tl.int64) * in_width + tap_x) * in_channels + start
        pixels = tl.load(x + shift, is_inside & (start + within < in_channels)[:, None], 0.0)
        tap = (tap_z * taps_high + tap_y) * taps_wide + tap_x
        filters = tl.load(weight + tap * in_channels + start, (start + within < in_channels)[None, :], 0.0)
        total = tl.dot(filters, pixels, total)
        tap_x += (start + DEPTH >= in_channels).to(tl.int32)
        depth = tl.where(start + DEPTH >= in_channels, 0, depth + 1)
        tap_y += (tap_x == taps_wide).to(tl.int32)
        tap_x = tl.where(tap_x == taps_wide, 0, tap_x)
        tap_z += (tap_y == taps_high).to(tl.int32)
        tap_y = tl.where(tap_y == taps_high, 0, tap_y)

    total += tl.load(bias + channel, exists & (has_bias > 0), 0.0).to(tl.float32)[:, None]
    if HEIGHT == 1:
        total *= tl.load(scale + sample * height + tile_y, has_scale > 0, 1.0)
    live, line = exists[:, None] & (y < height) & (x_ < width), sample.to(tl.int64) * height + y
    if has_residual:
        total += tl.load(residual + (line * width + x_) * channels + channel[:, None], live, 0.0).to(
            tl.float32
        )
    tl.store(out + (line * out_step * width + x_) * out_step * channels + channel[:, None], total, live)
    if TAKES_MOMENTS:
        tile = (sample * tl.cdiv(height, HEIGHT) + tile_y).to(tl.int64) * tl.cdiv(width, WIDTH) + tile_x
        moments += (tile * phases + phase) * (channels + PADDING) * 2
        rows, columns = height - tile_y * HEIGHT, width - tile_x * WIDTH
        _store_moments(moments, total, channel, channels, rows, columns, HEIGHT, WIDTH)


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
    fifth axis also spans samples, which are then frames: `x` has more of them than `out`. Without TMA,
    there is no factor for each filter, and only a phase's `out` may have gaps.
    """
    samples, height, width, channels = out.shape
    spans_samples = weight.dim() == 5
    taps_deep, taps_high, taps_wide, in_channels = (1, *weight.shape[1:])[-4:]
    spare = out if moments is None else moments
    vectors = out if bias is None else bias, spare if scale is None else scale, spare
    programs = samples * _count_tiles(out, tiling) * ceil_div(channels, tiling.channels)
    sizes = taps_deep, taps_high, taps_wide, *padding, *phase, *given(bias, scale, residual)
    constants = moments is not None, *tiling[:4], MOMENT_PADDING
    if not tiling.by_tma:
        masked_conv_kernel(
            x.device,
            programs,
            (x, weight, out, out if residual is None else residual, *vectors),
            (height, width, in_channels // 8, channels // 8, *sizes, *x.shape[1:3], math.isqrt(phase[1])),
            constants,
            tiling.warps,
            tiling.stages,
        )
        return
    tile = (1, tiling.height, tiling.width)
    out_tiles = tiles_of(out, (*tile, tiling.channels))
    conv_kernel(
        x.device,
        programs,
        (
            tiles_of(x, (*tile, tiling.depth)),
            tiles_of(weight.view(channels, -1), (tiling.channels, tiling.depth)),
            out_tiles,
            out_tiles if residual is None else tiles_of(residual, (*tile, tiling.channels)),
            *vectors,
        ),
        (height, width, in_channels, channels, *sizes),
        (spans_samples, scale is not None and tiling.height > 1, *constants),
        tiling.warps,
        tiling.stages,
    )


def _count_tiles(x: Tensor, tiling: Tiling) -> int:
    return ceil_div(x.shape[1], tiling.height) * ceil_div(x.shape[2], tiling.width)
