"""GroupNorm over channels-last data in three steps: moments, their merge into an affine, and that affine.

Moments are fp32 of shape [samples, tiles, channels + MOMENT_PADDING, 2]. For each tile of positions they hold
each channel's mean and its sum of squared deviations, and after the last channel the number of positions.
Being per channel, they serve any grouping, and a per-channel bias can be added after they were taken.
"""

import torch
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, card, ceil_div

MOMENT_PADDING = 4  # One column is used; four keep the rows aligned to memory sectors.
_ROWS, _CHANNELS = 32, 64


def empty_moments(samples: int, tiles: int, channels: int, device: torch.device) -> Tensor:
    return torch.empty((samples, tiles, channels + MOMENT_PADDING, 2), dtype=torch.float32, device=device)


@Kernel
def moments_kernel(
    x: tl.tensor,
    joined: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    rows: tl.int32,
    tile_rows: tl.int32,
    x_channels: int,
    channels: int,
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
    first = (tile // tiles).to(tl.int64) * rows + tile % tiles * tile_rows
    count = tl.minimum(tile_rows, rows - tile % tiles * tile_rows)
    in_x = channel < x_channels
    exists = channel < channels

    # Deviations from the tile's first row: raw squares would cancel when the mean is large.
    pivot = tl.load(x + first * x_channels + channel, in_x, 0.0).to(tl.float32)
    if joined is not None:
        joined_channels = channels - x_channels
        in_joined = exists & (channel >= x_channels)
        joined += channel - x_channels
        pivot += tl.load(joined + first * joined_channels, in_joined, 0.0).to(tl.float32)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in tl.range(0, count, ROWS, loop_unroll_factor=2):
        step = start + tl.arange(0, ROWS)[:, None]
        live = step < count
        row = first + step
        value = tl.load(x + row * x_channels + channel[None, :], live & in_x[None, :], 0.0)
        if joined is not None:
            other = tl.load(joined[None, :] + row * joined_channels, live & in_joined[None, :], 0.0)
            value = tl.where(in_x[None, :], value, other)
            tl.store(out + row * channels + channel[None, :], value, live & exists[None, :])
        deviation = tl.where(live, value.to(tl.float32) - pivot[None, :], 0.0)
        total += deviation
        squares += deviation * deviation

    drift = tl.sum(total, 0) / count
    moments += tile.to(tl.int64) * (channels + PADDING) * 2
    tl.store(moments + channel * 2, pivot + drift, exists)
    tl.store(moments + channel * 2 + 1, tl.maximum(tl.sum(squares, 0) - drift * drift * count, 0.0), exists)
    tl.store(moments + channels * 2, count.to(tl.float32))


@Kernel
def merge_moments_kernel(
    moments: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    affine: tl.tensor,
    tiles: tl.int32,
    frames: tl.int32,
    bias_stride: tl.int32,
    channels: tl.int32,
    groups: tl.int32,
    eps: float,
    BLOCK: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    width = channels // groups
    first_sample = (tl.program_id(0) // groups * frames).to(tl.int64)
    first_channel = tl.program_id(0) % groups * width
    has_bias = bias_stride >= 0

    # Each lane merges its share of the (tile, channel) pairs by Chan's formula.
    count = tl.zeros((BLOCK,), tl.float32)
    mean = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, frames * tiles * width, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        tile, channel = pair // width, first_channel + pair % width
        live = tile < frames * tiles
        record = moments + (first_sample * tiles + tile) * (channels + PADDING) * 2
        part_count = tl.load(record + channels * 2, live, 0.0)
        part_mean = tl.load(record + channel * 2, live, 0.0)
        part_squares = tl.load(record + channel * 2 + 1, live, 0.0)
        sample = first_sample + tile // tiles
        part_mean += tl.load(bias + sample * bias_stride + channel, live & has_bias, 0.0).to(tl.float32)
        share = part_count / tl.maximum(count + part_count, 1.0)
        gap = part_mean - mean
        squares += part_squares + gap * (count * share) * gap
        mean += gap * share
        count += part_count
    total = tl.sum(count)
    group_mean = tl.sum(mean * count) / total
    variance = tl.sum(squares + count * (mean - group_mean) * (mean - group_mean)) / total
    inverse_deviation = tl.rsqrt(variance + eps)

    for start in range(0, frames * width, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        sample, channel = first_sample + pair // width, first_channel + pair % width
        live = pair < frames * width
        scale = tl.load(gamma + channel).to(tl.float32) * inverse_deviation
        added = tl.load(bias + sample * bias_stride + channel, live & has_bias, 0.0).to(tl.float32)
        shift = tl.load(beta + channel).to(tl.float32) + (added - group_mean) * scale
        tl.store(affine + sample * 2 * channels + channel, scale, live)
        tl.store(affine + (sample * 2 + 1) * channels + channel, shift, live)


@Kernel
def affine_kernel(
    x: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    silu: tl.int32,
    channels: int,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    channel_blocks = tl.cdiv(channels, CHANNELS)
    tiles = tl.cdiv(rows, ROWS)
    tile = tl.program_id(0) // channel_blocks
    sample = (tile // tiles).to(tl.int64)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    row = tile % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    offset = (sample * rows + row) * channels + channel
    live = (row < rows) & (channel < channels)
    value = tl.load(x + offset, live).to(tl.float32)
    scale = tl.load(affine + sample * 2 * channels + channel, channel < channels)
    shift = tl.load(affine + (sample * 2 + 1) * channels + channel, channel < channels)
    value = value * scale + shift
    if silu:
        value = value / (1.0 + tl.exp(-value))
    tl.store(out + offset, value, live)


def take_moments(x: Tensor, joined: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `x` [samples, height, width, channels], with `joined`'s channels appended, and its moments."""
    samples, height, width, x_channels = x.shape
    rows, device = height * width, x.device
    channels = x_channels if joined is None else x_channels + joined.shape[3]
    out = None if joined is None else x.new_empty((samples, height, width, channels))
    channel_blocks = ceil_div(channels, _CHANNELS)
    tiles_to_fill_card = ceil_div(8 * card(device).processors, samples * channel_blocks)
    tile_rows = 2 * _ROWS * min(ceil_div(rows, 2 * _ROWS * tiles_to_fill_card), 16)
    tiles = ceil_div(rows, tile_rows)
    moments = empty_moments(samples, tiles, channels, device)
    moments_kernel(
        device,
        samples * tiles * channel_blocks,
        (x, joined, out, moments),
        (rows, tile_rows),
        (x_channels, channels, _ROWS, _CHANNELS, MOMENT_PADDING),
    )
    return (x if out is None else out), moments


def group_norm(
    x: Tensor,
    moments: Tensor,
    gamma: Tensor,
    beta: Tensor,
    groups: int,
    eps: float,
    bias: Tensor | None,
    frames: int,
    silu: bool,
    out: Tensor,
) -> Tensor:
    """Normalise `x + bias` over each group and each run of `frames` samples. `out` may be `x`."""
    samples, height, width, channels = x.shape
    rows, device = height * width, x.device
    affine = torch.empty((samples, 2, channels), dtype=torch.float32, device=device)
    # A negative stride stands for no bias, which spares compiling a second variant.
    bias_stride = -1 if bias is None else bias.stride(0) if bias.numel() > channels else 0
    merge_moments_kernel(
        device,
        samples // frames * groups,
        (moments, gamma if bias is None else bias, gamma, beta, affine),
        (moments.shape[1], frames, bias_stride, channels, groups),
        (eps, 1024, MOMENT_PADDING),
        warps=16,
    )
    affine_kernel(
        device,
        samples * ceil_div(rows, 2 * _ROWS) * ceil_div(channels, _CHANNELS),
        (x, affine, out),
        (rows, int(silu)),
        (channels, 2 * _ROWS, _CHANNELS),
    )
    return out
