"""A convolution's fp32 filters in fp16, each scaled by a power of two so that it fills fp16's range."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs


@Kernel
def fp16_filters_kernel(
    weight: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    length: tl.int32,
    depth: tl.int32,
    peak_to_scale: float,
    least_scale: float,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    weight += row * length
    out += row * length
    peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value = tl.load(weight + column, column < length, 0.0) / tl.load(gains + column % depth)
        peaks = tl.maximum(peaks, tl.abs(value))
    power = (tl.max(peaks).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    scale = tl.maximum(power * peak_to_scale, least_scale)
    tl.store(scales + row, scale)
    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value = tl.load(weight + column, column < length, 0.0) / tl.load(gains + column % depth)
        tl.store(out + column, value / scale, column < length)


def fp16_filters(
    weight: Tensor, gains: Tensor, peak_to_scale: float, least_scale: float, out: Tensor, scales: Tensor
) -> None:
    """`out × scales` is `weight / gains`. `weight` is dense, with its input channels last."""
    fp16_filters_kernel(
        weight.device,
        len(weight),
        (weight, gains, out, scales),
        (weight[0].numel(), len(gains)),
        (peak_to_scale, least_scale, 2048),
        warps=8,
    )
