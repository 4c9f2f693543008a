"""`silu(x × gain + shift)` over clips, forwards and backwards, where gain and shift change from cell to cell.

A cell is a square of pixels in one frame. Each lane of a program walks through one cell, so its gain and
shift are loaded once, and their gradients are summed with no exchange between threads and no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div

_CELLS, _CHANNELS = 16, 128
# Where one gain serves a whole clip, any cells will do.
_PLAIN_SIDE = 8


@triton.jit
def _own_cells(
    cells: tl.tensor, channels: tl.tensor, CELLS: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    channel_blocks = tl.cdiv(channels, CHANNELS)
    cell = tl.program_id(0) // channel_blocks * CELLS + tl.arange(0, CELLS)[:, None]
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return cell, channel, (cell < cells) & (channel < channels)


@triton.jit
def _corner(cell: tl.tensor, height: tl.tensor, width: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, ...]:
    """The number of the cell's first pixel, and how many rows and columns the frame has from there on."""
    high, wide = tl.cdiv(height, side), tl.cdiv(width, side)
    top, left = cell // wide % high * side, cell % wide * side
    return ((cell // (high * wide)).to(tl.int64) * height + top) * width + left, height - top, width - left


@triton.jit
def _through_silu(gradient: tl.tensor, before: tl.tensor) -> tl.tensor:
    sigmoid = 1.0 / (1.0 + tl.exp(-before))
    return gradient.to(tl.float32) * sigmoid * (1.0 + before * (1.0 - sigmoid))


@Kernel
def modulate_kernel(
    x: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    cells: tl.int32,
    cells_per_gain: tl.int32,
    height: tl.int32,
    width: tl.int32,
    side: tl.int32,
    channels: int,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    cell, channel, exists = _own_cells(cells, channels, CELLS, CHANNELS)
    corner, rows, columns = _corner(cell, height, width, side)
    place = (cell // cells_per_gain).to(tl.int64) * channels + channel
    gain, shift = tl.load(gains + place, exists), tl.load(shifts + place, exists)
    for pixel in range(side * side):
        live = exists & (pixel // side < rows) & (pixel % side < columns)
        offset = (corner + pixel // side * width + pixel % side) * channels + channel
        value = tl.load(x + offset, live).to(tl.float32) * gain + shift
        tl.store(out + offset, value / (1.0 + tl.exp(-value)), live)


@Kernel
def modulation_sums_kernel(
    x: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    gradient: tl.tensor,
    gain_sums: tl.tensor,
    shift_sums: tl.tensor,
    cells: tl.int32,
    cells_per_gain: tl.int32,
    height: tl.int32,
    width: tl.int32,
    side: tl.int32,
    channels: int,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    cell, channel, exists = _own_cells(cells, channels, CELLS, CHANNELS)
    corner, rows, columns = _corner(cell, height, width, side)
    place = (cell // cells_per_gain).to(tl.int64) * channels + channel
    gain, shift = tl.load(gains + place, exists, 0.0), tl.load(shifts + place, exists, 0.0)
    gain_sum = tl.zeros((CELLS, CHANNELS), tl.float32)
    shift_sum = tl.zeros((CELLS, CHANNELS), tl.float32)
    for pixel in range(side * side):
        live = exists & (pixel // side < rows) & (pixel % side < columns)
        offset = (corner + pixel // side * width + pixel % side) * channels + channel
        value = tl.load(x + offset, live, 0.0).to(tl.float32)
        before_silu = _through_silu(tl.load(gradient + offset, live, 0.0), value * gain + shift)
        gain_sum += before_silu * value
        shift_sum += before_silu
    place = cell.to(tl.int64) * channels + channel
    tl.store(gain_sums + place, gain_sum, exists)
    tl.store(shift_sums + place, shift_sum, exists)


@Kernel
def unmodulate_kernel(
    x: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    gradient: tl.tensor,
    slopes: tl.tensor,
    intercepts: tl.tensor,
    cells_per_clip: tl.int32,
    cells: tl.int32,
    cells_per_gain: tl.int32,
    height: tl.int32,
    width: tl.int32,
    side: tl.int32,
    channels: int,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    cell, channel, exists = _own_cells(cells, channels, CELLS, CHANNELS)
    corner, rows, columns = _corner(cell, height, width, side)
    place = (cell // cells_per_gain).to(tl.int64) * channels + channel
    gain, shift = tl.load(gains + place, exists), tl.load(shifts + place, exists)
    of_clip = cell // cells_per_clip * channels + channel
    slope, intercept = tl.load(slopes + of_clip, exists), tl.load(intercepts + of_clip, exists)
    for pixel in range(side * side):
        live = exists & (pixel // side < rows) & (pixel % side < columns)
        offset = (corner + pixel // side * width + pixel % side) * channels + channel
        value = tl.load(x + offset, live).to(tl.float32)
        before_silu = _through_silu(tl.load(gradient + offset, live), value * gain + shift)
        tl.store(gradient + offset, before_silu * gain + (value * slope + intercept), live)


def modulate(x: Tensor, gain: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    _launch(modulate_kernel, x, gain, (shift, out))
    return out


def modulation_sums(x: Tensor, gain: Tensor, shift: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gain` and `shift`."""
    grid = _grid(x, gain)[0]
    gain_sums, shift_sums = (gain.new_empty((*grid, x.shape[4])) for _ in range(2))
    _launch(modulation_sums_kernel, x, gain, (shift, gradient, gain_sums, shift_sums))
    return gain_sums.sum_to_size(gain.shape), shift_sums.sum_to_size(gain.shape)


def unmodulate(
    x: Tensor, gain: Tensor, shift: Tensor, gradient: Tensor, slope: Tensor, intercept: Tensor
) -> None:
    _launch(unmodulate_kernel, x, gain, (shift, gradient, slope, intercept), _grid(x, gain)[0][1:].numel())


def _grid(x: Tensor, gain: Tensor) -> tuple[torch.Size, int]:
    """The cells along each axis, and a cell's side."""
    clips, frames, height, width, _ = x.shape
    side = _PLAIN_SIDE if gain.shape[1:4] == (1, 1, 1) else height // gain.shape[2]
    return torch.Size((clips, frames, ceil_div(height, side), ceil_div(width, side))), side


def _launch(kernel: Kernel, x: Tensor, gain: Tensor, buffers: tuple[Tensor, ...], *sizes: int) -> None:
    grid, side = _grid(x, gain)
    cells, channels = grid.numel(), x.shape[4]
    kernel(
        x.device,
        ceil_div(cells, _CELLS) * ceil_div(channels, _CHANNELS),
        (x, gain, *buffers),
        (*sizes, cells, cells // gain.shape[:4].numel(), *x.shape[2:4], side),
        (channels, _CELLS, _CHANNELS),
        warps=8,
    )
