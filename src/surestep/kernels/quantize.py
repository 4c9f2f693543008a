"""Rows in FP8 or INT8, each with the scale that takes its largest magnitude to the format's largest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two
from surestep.utils.hadamard import group_size

# What one warp loads at once, in half precision.
_WARP_CHANNELS = 256


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 1e-30) / 448.0


@triton.jit
def _mix(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    fours = tl.reshape(x, (x.numel // (4 * STRIDE), 4, STRIDE))
    return tl.reshape(fours - 0.5 * tl.sum(fours, 1, keep_dims=True), x.shape)


@triton.jit
def _rotate(x: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """As `utils.hadamard.rotate`. A group lies within one warp, so this needs no shared memory."""
    for level in tl.static_range(4):
        if 4**level < GROUP:
            x = _mix(x, 4**level)
    return x


@triton.jit
def _magnitudes(x: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """INT8 has no NaN, so the scale must carry it. A maximum of floats drops it, and one of bits keeps it."""
    return tl.abs(x).to(tl.int32, bitcast=True) if GROUP else tl.abs(x)


@triton.jit
def _scale_of(peak: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return (peak.to(tl.float32, bitcast=True) + 1e-30) / 127.0 if GROUP else scale_for(peak)


@triton.jit
def _scaled(x: tl.tensor, scale: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    x *= 1.0 / scale
    # A cast would truncate. Adding 1.5 × 2²³ leaves the nearest integer in the lowest bits.
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8) if GROUP else x


@triton.jit
def quantize_rows(x: tl.tensor, exists: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values to store and their scales, for one row or several. `GROUP` comes from `rotation_for`."""
    x = _rotate(tl.where(exists, x, 0.0), GROUP)
    if len(x.shape) == 1:
        peak = tl.max(_magnitudes(x, GROUP))
    else:
        peak = tl.max(_magnitudes(x, GROUP), 1, keep_dims=True)
    scale = _scale_of(peak, GROUP)
    return _scaled(x, scale, GROUP), scale


@Kernel
def quantize_kernel(
    x: tl.tensor,
    raw: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    CHANNELS: tl.constexpr,
    RAW_CHANNELS: tl.constexpr,
    PIECES: tl.constexpr,
    RAW_PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row stays in registers, in pieces: one block would pad FLUX.2's 18432 channels to 32768."""
    await_inputs(OVERLAP)
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += row * CHANNELS
    raw += row * RAW_CHANNELS
    loaded = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(PIECES):
        column = index * BLOCK + within
        loaded += (tl.load(x + column, column < CHANNELS, 0.0),)
    for index in tl.static_range(RAW_PIECES):
        column = index * BLOCK + within
        loaded += (tl.load(raw + column, column < RAW_CHANNELS, 0.0),)
    pieces = ()  # type: tuple[tl.tensor, ...]
    peaks = _magnitudes(tl.zeros((BLOCK,), tl.float32), GROUP)
    for index in tl.static_range(PIECES + RAW_PIECES):
        value = loaded[index].to(tl.float32)
        if index >= PIECES:  # GELU by tanh's approximation, as a logistic function to the base 2.
            value /= 1.0 + tl.exp2(value * (-2.30220820 - 0.102943240 * value * value))
        value = _rotate(value, GROUP)
        peaks = tl.maximum(peaks, _magnitudes(value, GROUP))
        pieces += (value,)
    scale = _scale_of(tl.max(peaks), GROUP)
    tl.store(scales + row, scale)
    out += row * (CHANNELS + RAW_CHANNELS)
    for index in tl.static_range(PIECES):
        column = index * BLOCK + within
        tl.store(out + column, _scaled(pieces[index], scale, GROUP), column < CHANNELS)
    for index in tl.static_range(RAW_PIECES):
        column = index * BLOCK + within
        tl.store(
            out + CHANNELS + column, _scaled(pieces[PIECES + index], scale, GROUP), column < RAW_CHANNELS
        )


def rotation_for(out: Tensor | None) -> int:
    """The size of the groups that are rotated in INT8. It is 0 for any other output."""
    return group_size(out.shape[-1]) if out is not None and out.dtype == torch.int8 else 0


def quantize(x: Tensor | None, raw: Tensor | None, out: Tensor, scales: Tensor) -> None:
    """Each row of `out` is one of `x`, followed by the GELU of one of `raw`. No group may span the two."""
    widths = [0 if part is None else part.shape[-1] for part in (x, raw)]
    warps = 4 if sum(widths) <= 4096 else 8 if sum(widths) <= 20480 else 16
    block = min(warps * _WARP_CHANNELS, next_power_of_two(max(widths)))
    quantize_kernel(
        out.device,
        scales.numel(),
        (scales if x is None else x, scales if raw is None else raw, out, scales),
        (),
        (*widths, *(ceil_div(width, block) for width in widths), block, rotation_for(out)),
        warps,
    )
