"""GroupNorm in one launch, for small images: a program reads a few whole groups of one image twice."""

import math

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div

_ROWS, MAX_GROUP_CHANNELS = 128, 64


@Kernel
def small_norm_kernel(
    x: tl.tensor,
    joined: tl.tensor,
    bias: tl.tensor,
    time: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    has_bias: tl.int32,
    time_stride: tl.int32,
    silu: tl.int32,
    x_channels: int,
    channels: int,
    span: int,
    eps: float,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    spans = tl.cdiv(channels, span)
    sample = (tl.program_id(0) // spans).to(tl.int64)
    lane = tl.arange(0, CHANNELS)
    channel = (tl.program_id(0) % spans * span + lane)[None, :]
    exists = (lane[None, :] < span) & (channel < channels)
    in_x, in_joined = exists & (channel < x_channels), exists & (channel >= x_channels)
    joined_channels = channels - x_channels
    x += sample * rows * x_channels + channel
    joined += sample * rows * joined_channels + channel - x_channels

    # Deviations are from the first row: raw squares would cancel when the mean is large.
    pivot = tl.load(x, in_x, 0.0).to(tl.float32) + tl.load(joined, in_joined, 0.0)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        value = tl.load(x + row * x_channels, in_x & (row < rows), 0.0).to(tl.float32)
        value += tl.load(joined + row * joined_channels, in_joined & (row < rows), 0.0)
        deviation = tl.where(row < rows, value - pivot, 0.0)
        total += deviation
        squares += deviation * deviation
    drift = tl.sum(total, 0, keep_dims=True) / rows
    variance = tl.abs(tl.sum(squares, 0, keep_dims=True) / rows - drift * drift)

    added = tl.load(bias + channel, exists & (has_bias > 0), 0.0).to(tl.float32)
    added += tl.load(time + sample * time_stride + channel, exists & (time_stride >= 0), 0.0)
    mean = pivot + drift + added
    in_group = lane[:, None] // width == lane[None, :] // width
    group_mean = tl.sum(tl.where(in_group, mean, 0.0), 1)[None, :] / width
    variance += (mean - group_mean) * (mean - group_mean)
    scale = tl.rsqrt(tl.sum(tl.where(in_group, variance, 0.0), 1)[None, :] / width + eps)
    scale *= tl.load(gamma + channel, exists, 0.0)
    shift = tl.load(beta + channel, exists, 0.0) + (added - group_mean) * scale

    tl.debug_barrier()  # `out` may be `x`.
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        value = tl.load(x + row * x_channels, in_x & (row < rows), 0.0).to(tl.float32)
        value += tl.load(joined + row * joined_channels, in_joined & (row < rows), 0.0)
        value = value * scale + shift
        if silu:
            value = value / (1.0 + tl.exp(-value))
        tl.store(out + (sample * rows + row) * channels + channel, value, exists & (row < rows))


def group_norm(
    x: Tensor,
    joined: Tensor,
    gamma: Tensor,
    beta: Tensor,
    groups: int,
    eps: float,
    bias: Tensor | None,
    time: Tensor | None,
    silu: bool,
    out: Tensor,
) -> Tensor:
    """As `group_norm.group_norm`, for groups of at most `MAX_GROUP_CHANNELS` channels within one sample."""
    samples, height, width, channels = out.shape
    group_width = channels // groups
    # A program's channels are whole groups, and if possible a multiple of 16, which lets loads be vectors.
    unit = aligned if (aligned := math.lcm(group_width, 16)) <= MAX_GROUP_CHANNELS else group_width
    span = MAX_GROUP_CHANNELS // unit * unit
    time_stride = -1 if time is None else channels if time.shape[0] > 1 else 0
    small_norm_kernel(
        x.device,
        samples * ceil_div(channels, span),
        (x, joined, gamma if bias is None else bias, gamma if time is None else time, gamma, beta, out),
        (height * width, group_width, int(bias is not None), time_stride, int(silu)),
        (x.shape[3], channels, span, eps, _ROWS, MAX_GROUP_CHANNELS),
        warps=8,
    )
    return out
