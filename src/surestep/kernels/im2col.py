"""The 3×3 neighbours of each pixel as one row, which makes a convolution a plain matmul."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div

_BLOCK = 256


@Kernel
def im2col_kernel(
    x: tl.tensor,
    out: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    channels: int,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    blocks = tl.cdiv(channels, BLOCK)
    pixel = (tl.program_id(0) // blocks).to(tl.int64)
    channel, tap = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, 16)[:, None]
    down, across = tap // 3 - 1, tap % 3 - 1
    row, column = pixel // width % height + down, pixel % width + across
    live = (tap < 9) & (channel < channels)
    is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    value = tl.load(x + (pixel + down * width + across) * channels + channel, live & is_inside, 0.0)
    tl.store(out + (pixel * 9 + tap) * channels + channel, value, live)


def im2col(x: Tensor) -> Tensor:
    """From [samples, height, width, channels] to nine times the channels. Zeros surround each image."""
    samples, height, width, channels = x.shape
    out = x.new_empty((samples, height, width, 9 * channels))
    programs = samples * height * width * ceil_div(channels, _BLOCK)
    im2col_kernel(x.device, programs, (x, out), (height, width), (channels, _BLOCK))
    return out
