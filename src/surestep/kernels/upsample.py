"""A 3×3 convolution of a doubled image as four 2×2 ones: their filters, and weaving their results."""

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given

_BLOCK = 512


@triton.jit
def _merge(
    first: tl.tensor, middle: tl.tensor, last: tl.tensor, PHASE: tl.constexpr, TAP: tl.constexpr
) -> tl.tensor:
    """The sum of those of three taps that fall on one source pixel."""
    if TAP == 0:
        merged = first + middle if PHASE else first
    else:
        merged = last if PHASE else middle + last
    return merged


@triton.jit
def _merge_row(
    taps: tl.tensor, step: tl.tensor, live: tl.tensor, PHASE: tl.constexpr, TAP: tl.constexpr
) -> tl.tensor:
    first = tl.load(taps, live).to(tl.float32)
    middle = tl.load(taps + step, live).to(tl.float32)
    return _merge(first, middle, tl.load(taps + 2 * step, live).to(tl.float32), PHASE, TAP)


@Kernel
def phase_filters_kernel(
    weight: tl.tensor,
    out: tl.tensor,
    channels: tl.int32,
    depth: int,
    depth_stride: int,
    tap_stride: int,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    channel, inner = pair // depth, pair % depth
    live = channel < channels
    weight += channel * 9 * depth + inner * depth_stride
    for x in tl.static_range(4):  # phase and tap along the width
        top = _merge_row(weight, tap_stride, live, x // 2, x % 2)
        middle = _merge_row(weight + 3 * tap_stride, tap_stride, live, x // 2, x % 2)
        bottom = _merge_row(weight + 6 * tap_stride, tap_stride, live, x // 2, x % 2)
        for y in tl.static_range(4):
            row = ((y // 2 * 2 + x // 2) * channels + channel) * 4 + y % 2 * 2 + x % 2
            tl.store(out + row * depth + inner, _merge(top, middle, bottom, y // 2, y % 2), live)


def phase_filters(weight: Tensor) -> Tensor:
    """From [out, in, 3, 3], contiguous or channels-last, to [4, out, 2, 2, in]."""
    channels, depth = weight.shape[:2]
    out = weight.new_empty((4, channels, 2, 2, depth))
    programs, constants = ceil_div(channels * depth, _BLOCK), (depth, *weight.stride()[1::2], _BLOCK)
    phase_filters_kernel(weight.device, programs, (weight, out), (channels,), constants)
    return out


@Kernel
def weave_kernel(
    phases: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    has_bias: tl.int32,
    channels: int,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    channel_blocks, runs = tl.cdiv(channels, CHANNELS), tl.cdiv(width, PIXELS)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    x = tl.program_id(0) // channel_blocks % runs * PIXELS + tl.arange(0, PIXELS)[:, None]
    line = (tl.program_id(0) // channel_blocks // runs).to(tl.int64)
    y = line % height
    # The lower and right phases look one pixel further, so they are read one row or column on.
    source = (line // height * (height // 2 + 1) + (y + 1) // 2) * (width // 2 + 1) + (x + 1) // 2
    live = (x < width) & (channel < channels)
    value = tl.load(phases + (source * 4 + y % 2 * 2 + x % 2) * channels + channel, live).to(tl.float32)
    value += tl.load(bias + channel, (channel < channels) & (has_bias > 0), 0.0)
    tl.store(out + (line * width + x) * channels + channel, value, live)


def weave(phases: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """From [samples, h + 1, w + 1, 4 × channels] to `out`, [samples, 2 h, 2 w, channels]."""
    samples, height, width, channels = out.shape
    weave_kernel(
        out.device,
        samples * height * ceil_div(width, 16) * ceil_div(channels, 128),
        (phases, out if bias is None else bias, out),
        (height, width, *given(bias)),
        (channels, 16, 128),
    )
    return out
