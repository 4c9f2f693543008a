"""GroupNorm in one launch, for small images: a program reads a few whole groups of one image twice."""

import math

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two
from surestep.kernels.silu import silu_of

MAX_GROUP_CHANNELS = 64
# A program costs a whole tile's instructions even for 4×4 pixels, so tiles are small and loaded ahead.
_SPAN, _TILE, _WARPS, _AHEAD = 32, 2048, 4, 4


@triton.jit
def _load(sources: tl.tuple, row: tl.tensor, live: tl.tensor, JOINS: tl.constexpr) -> tl.tensor:
    x, x_channels, joined, joined_channels, in_x = sources
    value = tl.load(x + row * x_channels, live & in_x, 0.0)
    if JOINS:
        value += tl.load(joined + row * joined_channels, live & ~in_x, 0.0)
    return value.to(tl.float32)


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
    x_vectors: tl.int32,
    vectors: tl.int32,
    span_vectors: tl.int32,
    has_bias: tl.int32,
    time_rows: tl.int32,
    silu: tl.int32,
    share: float,
    eps: float,
    JOINS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Channels are counted in vectors, which tells the compiler how many it may move at once.

    `share` is one over the channels in a group.
    """
    await_inputs(OVERLAP)
    x_channels, channels, span = x_vectors * VECTOR, vectors * VECTOR, span_vectors * VECTOR
    spans = tl.cdiv(channels, span)
    sample = (tl.program_id(0) // spans).to(tl.int64)
    lane = tl.arange(0, CHANNELS)
    channel = (tl.program_id(0) % spans * span + lane)[None, :]
    exists = (lane[None, :] < span) & (channel < channels)
    in_x, joined_channels = channel < x_channels, channels - x_channels
    x += sample * rows * x_channels + channel
    joined += sample * rows * joined_channels + channel - x_channels
    sources = x, x_channels, joined, joined_channels, in_x
    gain, offset = tl.load(gamma + channel, exists, 0.0), tl.load(beta + channel, exists, 0.0)
    added = tl.load(bias + channel, exists & (has_bias > 0), 0.0).to(tl.float32)
    added += tl.load(
        time + sample % tl.maximum(time_rows, 1) * channels + channel, exists & (time_rows > 0), 0.0
    )

    # Deviations are from the first row: raw squares would cancel when the mean is large.
    pivot = _load(sources, 0, exists, JOINS)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in tl.range(0, rows, ROWS, num_stages=AHEAD):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        value = _load(sources, row, exists & (row < rows), JOINS)
        deviation = tl.where(row < rows, value - pivot, 0.0)
        total += deviation
        squares += deviation * deviation
    drift = tl.sum(total, 0, keep_dims=True) / rows
    variance = tl.abs(tl.sum(squares, 0, keep_dims=True) / rows - drift * drift)

    mean, group = pivot + drift + added, ((lane + 0.5) * share).to(tl.int32)
    in_group = group[:, None] == group[None, :]
    group_mean = tl.sum(tl.where(in_group, mean, 0.0), 1)[None, :] * share
    variance += (mean - group_mean) * (mean - group_mean)
    scale = tl.rsqrt(tl.sum(tl.where(in_group, variance, 0.0), 1)[None, :] * share + eps) * gain
    shift = offset + (added - group_mean) * scale

    tl.debug_barrier()  # `out` may be `x`.
    for start in tl.range(0, rows, ROWS, num_stages=AHEAD):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        value = _load(sources, row, exists & (row < rows), JOINS) * scale + shift
        if silu:
            value = silu_of(value)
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
    """As `ops.group_norm`, for groups of at most `MAX_GROUP_CHANNELS` channels within one sample."""
    samples, height, width, channels = out.shape
    group_width, x_channels = channels // groups, x.shape[3]
    span = max(1, _SPAN // group_width) * group_width
    block, vector = max(_SPAN, next_power_of_two(span)), math.gcd(8, span, x_channels, channels)
    vectors = x_channels // vector, channels // vector, span // vector
    small_norm_kernel(
        x.device,
        samples * ceil_div(channels, span),
        (x, joined, gamma if bias is None else bias, gamma if time is None else time, gamma, beta, out),
        (height * width, *vectors, int(bias is not None), 0 if time is None else len(time), int(silu)),
        (1 / group_width, eps, x_channels < channels, vector, _TILE // block, block, _AHEAD),
        warps=_WARPS,
    )
    return out
