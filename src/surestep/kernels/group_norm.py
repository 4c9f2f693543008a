"""GroupNorm over channels-last data: merge its moments into one affine for each channel, then apply that."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two
from surestep.kernels.moments import MOMENT_PADDING
from surestep.kernels.quantize import scale_for

_ROWS, _CHANNELS = 64, 64


@Kernel
def merge_moments_kernel(
    moments: tl.tensor,
    joined_moments: tl.tensor,
    bias: tl.tensor,
    time: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    affine: tl.tensor,
    peaks: tl.tensor,
    x_tiles: tl.int32,
    joined_tiles: tl.int32,
    x_channels: tl.int32,
    frames: tl.int32,
    has_bias: tl.int32,
    time_stride: tl.int32,
    channels: tl.int32,
    groups: tl.int32,
    eps: float,
    BOUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    width = channels // groups
    first_sample = (tl.program_id(0) // groups * frames).to(tl.int64)
    first_channel = tl.program_id(0) % groups * width
    has_time = time_stride >= 0

    # Each lane merges its share of the (tile, channel) pairs by Chan's formula.
    count = tl.zeros((BLOCK,), tl.float32)
    mean = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    highest = tl.full((BLOCK,), -float("inf"), tl.float32)
    lowest = tl.full((BLOCK,), float("inf"), tl.float32)
    for start in range(0, frames * tl.maximum(x_tiles, joined_tiles) * width, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        tile, channel = pair // width, first_channel + pair % width
        in_x = channel < x_channels
        tiles = tl.where(in_x, x_tiles, joined_tiles)
        columns = tl.where(in_x, x_channels, channels - x_channels)
        column = tl.where(in_x, channel, channel - x_channels)
        live = tile < frames * tiles
        place = (first_sample * tiles + tile) * (columns + PADDING) * 2
        record = tl.where(in_x, moments + place, joined_moments + place)
        part_count = tl.load(record + columns * 2, live, 0.0)
        part_mean = tl.load(record + column * 2, live, 0.0)
        part_squares = tl.load(record + column * 2 + 1, live, 0.0)
        sample = first_sample + tile // tiles
        part_mean += tl.load(bias + channel, live & (has_bias > 0), 0.0).to(tl.float32)
        part_mean += tl.load(time + sample * time_stride + channel, live & has_time, 0.0).to(tl.float32)
        if BOUNDS:  # No value is further from its tile's mean than the root of all their squares.
            reach = tl.sqrt(part_squares)
            highest = tl.where(live, tl.maximum(highest, part_mean + reach), highest)
            lowest = tl.where(live, tl.minimum(lowest, part_mean - reach), lowest)
        fraction = part_count / tl.maximum(count + part_count, 1.0)
        gap = part_mean - mean
        squares += part_squares + gap * (count * fraction) * gap
        mean += gap * fraction
        count += part_count
    total = tl.sum(count)
    group_mean = tl.sum(mean * count) / total
    variance = tl.sum(squares + count * (mean - group_mean) * (mean - group_mean)) / total
    inverse_deviation = tl.rsqrt(variance + eps)

    furthest = tl.max(tl.maximum(highest - group_mean, group_mean - lowest))
    peak = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, frames * width, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        sample, channel = first_sample + pair // width, first_channel + pair % width
        live = pair < frames * width
        scale = tl.load(gamma + channel).to(tl.float32) * inverse_deviation
        added = tl.load(bias + channel, live & (has_bias > 0), 0.0).to(tl.float32)
        added += tl.load(time + sample * time_stride + channel, live & has_time, 0.0).to(tl.float32)
        offset = tl.load(beta + channel).to(tl.float32)
        shift = offset + (added - group_mean) * scale
        tl.store(affine + sample * 2 * channels + channel, scale, live)
        tl.store(affine + (sample * 2 + 1) * channels + channel, shift, live)
        peak = tl.maximum(peak, tl.abs(scale) * furthest + tl.abs(offset))
    if BOUNDS:
        for frame in range(frames):
            tl.store(peaks + (first_sample + frame) * groups + tl.program_id(0) % groups, tl.max(peak))


@Kernel
def affine_kernel(
    x: tl.tensor,
    joined: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    out_scales: tl.tensor,
    gains: tl.tensor,
    rows: tl.int32,
    silu: tl.int32,
    groups: tl.int32,
    x_channels: int,
    channels: int,
    JOINS: tl.constexpr,
    GAINS: tl.constexpr,
    PEAKS: tl.constexpr,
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
    live = (row < rows) & (channel < channels)
    position = sample * rows + row
    value = tl.load(x + position * x_channels + channel, live & (channel < x_channels))
    if JOINS:
        joined += position * (channels - x_channels) + channel - x_channels
        value = tl.where(channel < x_channels, value, tl.load(joined, live & (channel >= x_channels)))
    scale = tl.load(affine + sample * 2 * channels + channel, channel < channels)
    shift = tl.load(affine + (sample * 2 + 1) * channels + channel, channel < channels)
    value = value.to(tl.float32) * scale + shift
    if silu:
        value = value / (1.0 + tl.exp(-value))
    if GAINS:
        value *= tl.load(gains + channel, channel < channels)
    if PEAKS:  # SiLU makes nothing larger.
        group = tl.arange(0, PEAKS)
        out_scale = scale_for(tl.max(tl.load(peaks + sample * groups + group, group < groups, 0.0)))
        tl.store(out_scales + sample, out_scale, tl.program_id(0) % (tiles * channel_blocks) == 0)
        value *= 1.0 / out_scale
    tl.store(out + position * channels + channel, value, live)


def merge_moments(
    moments: Tensor,
    joined_moments: Tensor,
    gamma: Tensor,
    beta: Tensor,
    groups: int,
    eps: float,
    bias: Tensor | None,
    time: Tensor | None,
    frames: int,
    peaks: Tensor | None = None,
    few_tiles: bool = False,
) -> Tensor:
    """The scale and shift, [samples, 2, channels], that normalize `x + bias + time` when applied to `x`.

    A norm spans a group and a run of `frames` samples. Channels that `moments` lack come from the others.
    `peaks`, [samples, groups], receive a bound on the magnitudes of the norm's result. `few_tiles` only
    picks a kernel, with which the groups of a large batch all run at once.
    """
    samples, channels = moments.shape[0], gamma.shape[0]
    affine = moments.new_empty((samples, 2, channels))
    # A negative stride stands for no time, which spares compiling a second variant.
    time_stride = -1 if time is None else channels if time.shape[0] > 1 else 0
    added = gamma if bias is None else bias, gamma if time is None else time
    merge_moments_kernel(
        moments.device,
        samples // frames * groups,
        (moments, joined_moments, *added, gamma, beta, affine, affine if peaks is None else peaks),
        (
            moments.shape[1],
            joined_moments.shape[1],
            moments.shape[2] - MOMENT_PADDING,
            frames,
            int(bias is not None),
            time_stride,
            channels,
            groups,
        ),
        (eps, peaks is not None, 32 if few_tiles else 512, MOMENT_PADDING),
        warps=1 if few_tiles else 4,
    )
    return affine


def apply_affine(
    x: Tensor,
    joined: Tensor,
    affine: Tensor,
    peaks: Tensor | None,
    silu: bool,
    gains: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None = None,
) -> None:
    """Those of `out`'s channels that `x` lacks come from `joined`. `out` may be `x`.

    With `peaks`, it is in FP8 and has a scale for each sample. `gains` multiply its channels last of all.
    """
    groups = 0 if peaks is None else peaks.shape[1]
    samples, height, width, channels = out.shape
    rows, x_channels = height * width, x.shape[3]
    scaling = (affine, affine) if peaks is None else (peaks, out_scales)
    flags = x_channels < channels, gains is not None
    affine_kernel(
        x.device,
        samples * ceil_div(rows, _ROWS) * ceil_div(channels, _CHANNELS),
        (x, joined, affine, out, *scaling, affine if gains is None else gains),
        (rows, int(silu), groups),
        (x_channels, channels, *flags, groups and next_power_of_two(groups), _ROWS, _CHANNELS),
    )
