"""The statistics that GroupNorm needs, taken alone or in the pass that finishes a convolution.

Moments are fp32 of shape [samples, tiles, channels + MOMENT_PADDING, 2]. For each tile of positions they hold
each channel's mean and its sum of squared deviations, and after the last channel the number of positions.
Being per channel, they serve any grouping, and a per-channel bias can be added after they were taken.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, count_sms, given

MOMENT_PADDING = 4  # One column is used; four keep the rows aligned to memory sectors.
_ROWS, _CHANNELS = 64, 64
_MAX_STEPS, _PROGRAMS_PER_SM = 16, 4
_COARSENING = 64


def empty_moments(samples: int, tiles: int, channels: int, device: torch.device) -> Tensor:
    return torch.empty((samples, tiles, channels + MOMENT_PADDING, 2), dtype=torch.float32, device=device)


@Kernel
def moments_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    moments: tl.tensor,
    rows: tl.int32,
    tile_rows: tl.int32,
    has_bias: tl.int32,
    has_scale: tl.int32,
    has_residual: tl.int32,
    channels: int,
    UPDATE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    channel_blocks = tl.cdiv(channels, CHANNELS)
    tiles = tl.cdiv(rows, tile_rows)
    tile = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < channels
    count = tl.minimum(tile_rows, rows - tile % tiles * tile_rows)
    first = ((tile // tiles).to(tl.int64) * rows + tile % tiles * tile_rows) * channels
    x += first
    residual += first

    # Deviations are from the tile's first row: raw squares would cancel when the mean is large.
    pivot = tl.load(x + channel, exists, 0.0).to(tl.float32)
    if UPDATE:
        added = tl.load(bias + channel, exists & (has_bias > 0), 0.0).to(tl.float32)
        factor = tl.load(scale + tile // tiles, has_scale > 0, 1.0)
        pivot = (pivot + added) * factor + tl.load(residual + channel, exists & (has_residual > 0), 0.0)
        tl.debug_barrier()  # Every thread has its pivot before any overwrites the first row.
    total = tl.zeros((ROWS // 4, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS // 4, CHANNELS), tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        offset = row * channels + channel[None, :]
        live = (row < count) & exists[None, :]
        value = tl.load(x + offset, live, 0.0).to(tl.float32)
        if UPDATE:
            value = (value + added[None, :]) * factor
            value += tl.load(residual + offset, live & (has_residual > 0), 0.0)
            tl.store(x + offset, value, live)
        deviation = tl.where(live, value - pivot[None, :], 0.0)
        total += _fold(deviation, ROWS, CHANNELS)
        squares += _fold(deviation * deviation, ROWS, CHANNELS)

    drift = tl.sum(total, 0) / count
    moments += tile.to(tl.int64) * (channels + PADDING) * 2
    tl.store(moments + channel * 2, pivot + drift, exists)
    tl.store(moments + channel * 2 + 1, tl.abs(tl.sum(squares, 0) - drift * drift * count), exists)
    tl.store(moments + channels * 2, count.to(tl.float32))


@triton.jit
def _fold(values: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """Sum the four rows that each thread holds, which needs no exchange between threads."""
    return tl.sum(values.reshape(4, ROWS // 4, CHANNELS), 0)


@Kernel
def coarsen_kernel(
    fine: tl.tensor,
    coarse: tl.tensor,
    tiles: tl.int32,
    channels: tl.int32,
    TILES: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    channel_blocks, runs = tl.cdiv(channels, CHANNELS), tl.cdiv(tiles, TILES)
    run = (tl.program_id(0) // channel_blocks).to(tl.int64)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tile = run % runs * TILES + tl.arange(0, TILES)[:, None]
    live = (tile < tiles) & (channel < channels)
    fine += (run // runs * tiles + tile) * (channels + PADDING) * 2
    counts = tl.load(fine + channels * 2, tile < tiles, 0.0)
    means = tl.load(fine + channel * 2, live, 0.0)
    squares = tl.load(fine + channel * 2 + 1, live, 0.0)
    count = tl.sum(counts)
    mean = tl.sum(means * counts, 0, keep_dims=True) / count
    squares += counts * (means - mean) * (means - mean)
    coarse += run * (channels + PADDING) * 2
    tl.store(coarse + channel * 2, mean, channel < channels)
    tl.store(coarse + channel * 2 + 1, tl.sum(squares, 0, keep_dims=True), channel < channels)
    tl.store(coarse + channels * 2, count)


def coarsen(fine: Tensor) -> Tensor:
    """The same moments in fewer tiles. A convolution leaves thousands, and their merge has few programs."""
    samples, tiles, channels = fine.shape[0], fine.shape[1], fine.shape[2] - MOMENT_PADDING
    coarse = empty_moments(samples, ceil_div(tiles, _COARSENING), channels, fine.device)
    programs = samples * coarse.shape[1] * ceil_div(channels, 32)
    coarsen_kernel(
        fine.device, programs, (fine, coarse), (tiles, channels), (_COARSENING, 32, MOMENT_PADDING)
    )
    return coarse


def take_moments(
    x: Tensor, bias: Tensor | None = None, scale: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """Overwrite `x` [samples, height, width, channels] with `(x + bias) × scale + residual`, where any of
    those is given, and return its moments. `scale` is fp32, one for each sample."""
    samples, height, width, channels = x.shape
    rows, device = height * width, x.device
    channel_blocks = ceil_div(channels, _CHANNELS)
    tiles_to_fill_gpu = ceil_div(_PROGRAMS_PER_SM * count_sms(device), samples * channel_blocks)
    tile_rows = _ROWS * min(ceil_div(rows, _ROWS * tiles_to_fill_gpu), _MAX_STEPS)
    tiles = ceil_div(rows, tile_rows)
    moments = empty_moments(samples, tiles, channels, device)
    flags = given(bias, scale, residual)
    moments_kernel(
        device,
        samples * tiles * channel_blocks,
        (
            x,
            x if bias is None else bias,
            moments if scale is None else scale,
            x if residual is None else residual,
            moments,
        ),
        (rows, tile_rows, *flags),
        (channels, any(flags), _ROWS, _CHANNELS, MOMENT_PADDING),
    )
    return moments
