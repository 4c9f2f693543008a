"""Wan's norm over each pixel's channels, with the bias before it and the SiLU after it."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, next_power_of_two


@Kernel
def pixel_norm_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    pixels: tl.int32,
    has_bias: tl.int32,
    silu: tl.int32,
    channels: int,
    length: float,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :].broadcast_to(PIXELS, BLOCK)  # As in `head_norm_kernel`.
    exists = channel < channels
    live = (pixel < pixels) & exists
    value = tl.load(x + pixel * channels + channel, live, 0.0).to(tl.float32)
    value += tl.load(bias + channel, exists & (has_bias > 0), 0.0)
    # The floor is that of `F.normalize`, squared.
    value *= tl.rsqrt(tl.maximum(tl.sum(value * value, 1, keep_dims=True), 1e-24)) * length
    value *= tl.load(gamma + channel, exists, 0.0)
    if silu:
        value = value / (1.0 + tl.exp(-value))
    tl.store(out + pixel * channels + channel, value, live)


def pixel_norm(x: Tensor, bias: Tensor | None, gamma: Tensor, length: float, silu: bool, out: Tensor) -> None:
    channels = x.shape[-1]
    pixels, block = x.numel() // channels, next_power_of_two(channels)
    block_pixels = max(1, 4096 // block)
    pixel_norm_kernel(
        x.device,
        ceil_div(pixels, block_pixels),
        (x, gamma if bias is None else bias, gamma, out),
        (pixels, *given(bias), int(silu)),
        (channels, length, block, block_pixels),
    )
