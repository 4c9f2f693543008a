"""Norms over each pixel's channels, with the bias before them and the SiLU after them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, next_power_of_two
from surestep.kernels.silu import silu_of

# The elements in one block, alone or as one of three.
_ELEMENTS, _ELEMENTS_OF_THIRD, _WARPS = 4096, 1024, 4


@Kernel
def pixel_norm_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    pixels: tl.int32,
    has_bias: tl.int32,
    silu: tl.int32,
    channels: int,
    length: float,
    GAINS: tl.constexpr,
    THIRDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `THIRDS`, three blocks make up the channels, so that none of a block is padding."""
    await_inputs(OVERLAP)
    first = tl.program_id(0).to(tl.int64) * PIXELS
    x, out = x + first * channels, out + first * channels
    pixel, channel = tl.arange(0, PIXELS)[:, None], tl.arange(0, BLOCK)[None, :]
    if BLOCK > 64:  # As in `head_norm_kernel`. A short row of weights is shared for free.
        channel = channel.broadcast_to(PIXELS, BLOCK)
    offset, exists = pixel * channels + channel, channel < channels
    live, is_biased = (pixel < (pixels - first).to(tl.int32)) & exists, exists & (has_bias > 0)
    values = ()
    squares = tl.zeros((PIXELS, BLOCK), tl.float32)
    for start in tl.static_range(0, 3 * BLOCK if THIRDS else BLOCK, BLOCK):
        value = tl.load(x + start + offset, live, 0.0).to(tl.float32)
        value += tl.load(bias + start + channel, is_biased, 0.0)
        squares += value * value
        values += (value,)  # type: ignore[assignment]
    # The floor is that of `F.normalize`, squared.
    scale = tl.rsqrt(tl.maximum(tl.sum(squares, 1, keep_dims=True), 1e-24)) * length
    for start in tl.static_range(0, 3 * BLOCK if THIRDS else BLOCK, BLOCK):
        value = values[start // BLOCK] * scale * tl.load(gamma + start + channel, exists, 0.0)
        if silu:
            value = silu_of(value)
        if GAINS:
            value *= tl.load(gains + start + channel, exists, 0.0)
        tl.store(out + start + offset, value, live)


def pixel_norm(
    x: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    length: float,
    silu: bool,
    out: Tensor,
    gains: Tensor | None,
) -> None:
    channels = x.shape[-1]
    pixels, block = x.numel() // channels, next_power_of_two(channels)
    in_thirds = 4 * channels == 3 * block
    block, elements = (block // 4, _ELEMENTS_OF_THIRD) if in_thirds else (block, _ELEMENTS)
    block_pixels = max(1, elements // block)
    pixel_norm_kernel(
        x.device,
        ceil_div(pixels, block_pixels),
        (x, gamma if bias is None else bias, gamma, gamma if gains is None else gains, out),
        (pixels, *given(bias), int(silu)),
        (channels, length, gains is not None, in_thirds, block, block_pixels),
        _WARPS,
    )


@Kernel
def pixel_norm_gradients_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    gradient: tl.tensor,
    of_x: tl.tensor,
    of_gamma: tl.tensor,
    pixels: tl.int32,
    channels: int,
    length: float,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program writes its own row of `of_gamma`, since atomic sums would differ from run to run."""
    await_inputs(OVERLAP)
    program = tl.program_id(0).to(tl.int64)
    pixel = program * PIXELS + tl.arange(0, PIXELS)[:, None]
    column = tl.arange(0, BLOCK)
    channel = column[None, :].broadcast_to(PIXELS, BLOCK)
    live = (pixel < pixels) & (channel < channels)
    value = tl.load(x + pixel * channels + channel, live, 0.0).to(tl.float32)
    squares = tl.sum(value * value, 1, keep_dims=True)
    inverse = tl.rsqrt(tl.maximum(squares, 1e-24))
    unit, gain = value * inverse, tl.load(gamma + channel, live, 0.0).to(tl.float32) * length
    sigmoid = 1.0 / (1.0 + tl.exp(-unit * gain))
    before_silu = tl.load(gradient + pixel * channels + channel, live, 0.0).to(tl.float32)
    before_silu *= sigmoid * (1.0 + unit * gain * (1.0 - sigmoid))
    tl.store(
        of_gamma + program * channels + column, tl.sum(before_silu * unit, 0) * length, column < channels
    )
    of_unit = before_silu * gain
    along = tl.where(squares > 1e-24, tl.sum(of_unit * unit, 1, keep_dims=True), 0.0)
    tl.store(of_x + pixel * channels + channel, (of_unit - unit * along) * inverse, live)


def pixel_norm_gradients(x: Tensor, gamma: Tensor, length: float, gradient: Tensor) -> tuple[Tensor, Tensor]:
    channels = x.shape[-1]
    pixels, block = x.numel() // channels, next_power_of_two(channels)
    block_pixels = max(1, 4096 // block)
    programs = ceil_div(pixels, block_pixels)
    of_x, of_gamma = torch.empty_like(x), x.new_empty((programs, channels), dtype=torch.float32)
    pixel_norm_gradients_kernel(
        x.device,
        programs,
        (x, gamma, gradient, of_x, of_gamma),
        (pixels,),
        (channels, length, block, block_pixels),
        warps=8,
    )
    return of_x, of_gamma.sum(0)


@triton.jit
def _mirrored(index: tl.tensor, size: tl.tensor, reflects: tl.tensor) -> tl.tensor:
    """The pixel within a row or column that stands at `index`, which is at most one beyond its ends."""
    return tl.where(index < 0, reflects, tl.where(index >= size, size - 1 - reflects, index))


@Kernel
def pad_clip_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    frames: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_frames: tl.int32,
    before: tl.int32,
    margin: tl.int32,
    reflects: tl.int32,
    activates: tl.int32,
    has_bias: tl.int32,
    gain_rows: tl.int32,
    shift_rows: tl.int32,
    channels: int,
    eps: float,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program writes a run of one padded frame, so the padding is normalized again and not copied."""
    await_inputs(OVERLAP)
    out_width = width + 2 * margin
    area = (height + 2 * margin) * out_width
    runs = tl.cdiv(area, PIXELS)
    out_frame = tl.program_id(0) // runs
    pixel = tl.program_id(0) % runs * PIXELS + tl.arange(0, PIXELS)[:, None]
    clip = out_frame // out_frames
    frame = clip * frames + tl.minimum(tl.maximum(out_frame % out_frames - before, 0), frames - 1)
    row = _mirrored(pixel // out_width - margin, height, reflects)
    column = _mirrored(pixel % out_width - margin, width, reflects)
    source = (frame.to(tl.int64) * height + row) * width + column

    channel = tl.arange(0, BLOCK)[None, :].broadcast_to(PIXELS, BLOCK)
    exists = channel < channels
    live = (pixel < area) & exists
    value = tl.load(x + source * channels + channel, live, 0.0).to(tl.float32)
    if activates:
        value += tl.load(bias + channel, exists & (has_bias > 0), 0.0)
        squares = tl.maximum(tl.sum(value * value, 1, keep_dims=True) + eps * channels, 1e-24)
        value *= tl.rsqrt(squares / channels)
        if gain_rows:
            value *= tl.load(gain + clip % gain_rows * channels + channel, exists, 0.0)
        if shift_rows:
            value += tl.load(shift + clip % shift_rows * channels + channel, exists, 0.0)
        value = value / (1.0 + tl.exp(-value))
    tl.store(out + (out_frame.to(tl.int64) * area + pixel) * channels + channel, value, live)


def pad_clip(
    x: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float | None,
    before: int,
    reflects: bool,
    out: Tensor,
) -> None:
    """The rest of the padding follows from `out`'s shape. Without `eps` it only copies."""
    clips, out_frames, out_height, out_width, channels = out.shape
    block = next_power_of_two(channels)
    block_pixels = max(1, 4096 // block)
    margin = (out_height - x.shape[2]) // 2
    rows = (0 if term is None else len(term) for term in (gain, shift))
    pad_clip_kernel(
        x.device,
        clips * out_frames * ceil_div(out_height * out_width, block_pixels),
        (x, *(x if term is None else term for term in (bias, gain, shift)), out),
        (*x.shape[1:4], out_frames, before, margin, int(reflects), int(eps is not None), *given(bias), *rows),
        (channels, float(eps or 0), block, block_pixels),
    )
