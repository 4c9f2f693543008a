"""A 3×3 convolution over frames to a few channels, which alone would leave a matmul's tile nearly empty.

So each pixel is multiplied once by all nine taps of every filter, and a second kernel sums the neighbours.
"""

import torch
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div

_PIXELS, _DEPTH, _WARPS, _STAGES = 128, 32, 4, 3
_SUM_PIXELS, _SUM_WARPS = 512, 4
# Nine for each of up to three filters.
_PLANES = 32


@Kernel
def tap_products_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    products: tl.tensor,
    frames: tl.int32,
    area: tl.int32,
    taps: tl.int32,
    planes: tl.int32,
    depth: int,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PLANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    # Neighbours in time run together, so that each frame is read from memory once.
    runs, steps = tl.cdiv(area, PIXELS), depth // DEPTH
    frame, run = tl.program_id(0) % frames, tl.program_id(0) // frames % runs
    clip = (tl.program_id(0) // frames // runs).to(tl.int64)
    pixel, plane, within = run * PIXELS + tl.arange(0, PIXELS), tl.arange(0, PLANES), tl.arange(0, DEPTH)

    source = (clip * (frames + taps - 1) + frame) * area + tl.minimum(pixel, area - 1)
    x += source[:, None] * depth + within[None, :]
    weight += tl.minimum(plane, planes - 1)[None, :] * (taps * depth) + within[:, None]
    total = tl.zeros((PIXELS, PLANES), tl.float32)
    for step in range(taps * steps):
        pixels = tl.load(x + tl.cast(step // steps, tl.int64) * area * depth + step % steps * DEPTH)
        # Only fp32 heeds the precision. This one is as exact as fp32, whether or not TF32 is allowed.
        total = tl.dot(pixels, tl.load(weight + step * DEPTH), total, input_precision="tf32x3")
    products += ((clip * frames + frame) * planes + plane[None, :]) * runs * PIXELS + pixel[:, None]
    tl.store(products, total, plane[None, :] < planes)


@Kernel
def tap_sums_kernel(
    products: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    frames: tl.int32,
    area: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    channels: tl.int32,
    PIXELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    runs = tl.cdiv(area, PIXELS)
    image = (tl.program_id(0) // runs).to(tl.int64)
    clip, channel, frame = image // frames // channels, image // frames % channels, image % frames
    pixel = tl.program_id(0) % runs * PIXELS + tl.arange(0, PIXELS)
    column, first = pixel % width, ((clip * frames + frame) * channels + channel) * 9
    total = tl.zeros((PIXELS,), tl.float32) + tl.load(bias + channel).to(tl.float32)
    for tap in tl.static_range(9):
        above, beside = pixel + (tap // 3 - 1) * width, column + (tap % 3 - 1)
        is_inside = (above >= 0) & (above < area) & (beside >= 0) & (beside < width)
        total += tl.load(products + (first + tap) * pitch + above + (tap % 3 - 1), is_inside, 0.0)
    tl.store(out + image * area + pixel, total, pixel < area)


def thin_conv(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    """`weight` is [filters, 3, 3, taps over frames, channels], and `out` has its channels second."""
    clips, channels, frames, height, width = out.shape
    area, planes = height * width, 9 * channels
    runs = ceil_div(area, _PIXELS)
    # Whole runs, so that the stores are aligned at any size.
    products = x.new_empty((clips, frames, planes, runs * _PIXELS), dtype=torch.float32)
    tap_products_kernel(
        x.device,
        clips * frames * runs,
        (x, weight, products),
        (frames, area, weight.shape[3], planes),
        (x.shape[4], _PIXELS, _DEPTH, _PLANES),
        _WARPS,
        _STAGES,
    )
    tap_sums_kernel(
        x.device,
        clips * channels * frames * ceil_div(area, _SUM_PIXELS),
        (products, bias, out),
        (frames, area, width, runs * _PIXELS, channels),
        (_SUM_PIXELS,),
        _SUM_WARPS,
    )
