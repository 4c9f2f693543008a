"""Rows in FP8, each with the scale that takes its largest magnitude to the largest that the format has."""

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, next_power_of_two


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, 1e-30) / 448.0


@Kernel
def quantize_kernel(
    x: tl.tensor,
    raw: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    channels: int,
    raw_channels: int,
    BLOCK: tl.constexpr,
    RAW_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    peak = 0.0
    if BLOCK:
        column = tl.arange(0, BLOCK)
        value = tl.load(x + row * channels + column, column < channels, 0.0).to(tl.float32)
        peak = tl.max(tl.abs(value))
    if RAW_BLOCK:
        raw_column = tl.arange(0, RAW_BLOCK)
        gelu = tl.load(raw + row * raw_channels + raw_column, raw_column < raw_channels, 0.0).to(tl.float32)
        # tanh's approximation, as a logistic function to the base 2.
        gelu = gelu / (1.0 + tl.exp2(gelu * (-2.30220820 - 0.102943240 * gelu * gelu)))
        peak = tl.maximum(peak, tl.max(tl.abs(gelu)))
    scale = scale_for(peak)
    tl.store(scales + row, scale)
    out += row * (channels + raw_channels)
    if BLOCK:
        tl.store(out + column, value * (1.0 / scale), column < channels)
    if RAW_BLOCK:
        tl.store(out + channels + raw_column, gelu * (1.0 / scale), raw_column < raw_channels)


def quantize(x: Tensor | None, raw: Tensor | None, out: Tensor, scales: Tensor) -> None:
    """Each row of `out` is one of `x`, followed by the GELU of one of `raw`."""
    widths = [0 if part is None else part.shape[-1] for part in (x, raw)]
    blocks = [width and next_power_of_two(width) for width in widths]
    quantize_kernel(
        out.device,
        scales.numel(),
        (scales if x is None else x, scales if raw is None else raw, out, scales),
        (),
        (*widths, *blocks),
        warps=4 if sum(blocks) <= 4096 else 8,
    )
