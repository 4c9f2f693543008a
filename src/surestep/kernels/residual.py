"""The additions that end a convolution whose output no GroupNorm reads."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given

_PIXELS, _CHANNELS = 64, 64


@Kernel
def residual_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    pixels: tl.int32,
    has_bias: tl.int32,
    has_residual: tl.int32,
    channels: int,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    channel_blocks = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixel = (tl.program_id(0) // channel_blocks).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    offset, live = pixel * channels + channel, (pixel < pixels) & (channel < channels)
    value = tl.load(x + offset, live).to(tl.float32)
    value += tl.load(bias + channel, (channel < channels) & (has_bias > 0), 0.0)
    value += tl.load(residual + offset, live & (has_residual > 0), 0.0)
    tl.store(x + offset, value, live)


def add_residual(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    """In place. All are dense, with their channels last."""
    pixels, channels = x.shape[:-1].numel(), x.shape[-1]
    residual_kernel(
        x.device,
        ceil_div(pixels, _PIXELS) * ceil_div(channels, _CHANNELS),
        (x, x if bias is None else bias, x if residual is None else residual),
        (pixels, *given(bias, residual)),
        (channels, _PIXELS, _CHANNELS),
    )
