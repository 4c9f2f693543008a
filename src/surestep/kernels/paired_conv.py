"""A 3×3×3 convolution with 96 filters, two frames at a time.

Hopper's matmuls take filters in blocks of 64, so one frame alone would be padded to 128. Two frames fill
three blocks: each has one for its first 64 filters, and they share one for their last 32.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, tiles_of

FILTERS = 96
# Two programs fit on an SM, so one's epilogue runs beside the other's matmuls.
_HEIGHT, _WIDTH, _DEPTH, _WARPS, _STAGES = 8, 16, 32, 4, 4


@triton.jit
def _add_frames(
    totals: tl.tuple,
    operands: tl.tuple,
    corner: tl.tuple,
    IN_CHANNELS: tl.constexpr,
    START: tl.constexpr,
    STOP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Of the pair's four input frames, the first output reads 0 to 2 and the second 1 to 3."""
    first, second, shared = totals
    x, own_weight, shared_weight = operands
    frame, y, x_ = corner
    COLUMNS: tl.constexpr = 9 * IN_CHANNELS
    for start in range(START * COLUMNS, STOP * COLUMNS, DEPTH):
        source, column = start // COLUMNS, start % COLUMNS
        tap, depth = column // IN_CHANNELS, column % IN_CHANNELS
        pixels = x.load([frame + source, y + tap // 3, x_ + tap % 3, depth]).reshape(first.shape[1], DEPTH).T
        if START < 3:
            first = tl.dot(own_weight.load([0, start]), pixels, first)
        if START > 0:
            second = tl.dot(own_weight.load([0, start - COLUMNS]), pixels, second)
        # Two neighbouring taps over frames. The earlier one is the second output's.
        shared = tl.dot(shared_weight.load([source * 32, column]), pixels, shared)
    return first, second, shared


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tensor_descriptor,
    residual: tl.tensor_descriptor,
    terms: tl.tuple,
    corner: tl.tuple,
    FIRST: tl.constexpr,
) -> None:
    bias, scale, has_bias, has_scale, has_residual = terms
    frame, y, x_ = corner
    channel = FIRST + tl.arange(0, total.shape[0])
    total *= tl.load(scale + channel, has_scale > 0, 1.0).to(tl.float32)[:, None]
    total += tl.load(bias + channel, has_bias > 0, 0.0).to(tl.float32)[:, None]
    if has_residual:
        added = residual.load([frame, y, x_, FIRST]).reshape(total.shape[1], total.shape[0])
        total += added.T.to(tl.float32)
    out.store([frame, y, x_, FIRST], total.to(out.dtype).T.reshape(out.block_shape))


@Kernel
def paired_conv_kernel(
    x: tl.tensor_descriptor,
    own_weight: tl.tensor_descriptor,
    shared_weight: tl.tensor_descriptor,
    own_out: tl.tensor_descriptor,
    shared_out: tl.tensor_descriptor,
    own_residual: tl.tensor_descriptor,
    shared_residual: tl.tensor_descriptor,
    bias: tl.tensor,
    scale: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    padding: tl.int32,
    has_bias: tl.int32,
    has_scale: tl.int32,
    has_residual: tl.int32,
    IN_CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    tile, tiles_high, tiles_wide = tl.program_id(0), tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    frame = tile // (tiles_high * tiles_wide) * 2
    y, x_ = tile // tiles_wide % tiles_high * HEIGHT, tile % tiles_wide * WIDTH

    zeros = tl.zeros((64, HEIGHT * WIDTH), tl.float32)
    operands, corner = (x, own_weight, shared_weight), (frame, y - padding, x_ - padding)
    totals = _add_frames((zeros, zeros, zeros), operands, corner, IN_CHANNELS, 0, 1, DEPTH)
    totals = _add_frames(totals, operands, corner, IN_CHANNELS, 1, 3, DEPTH)
    first, second, shared = _add_frames(totals, operands, corner, IN_CHANNELS, 3, 4, DEPTH)

    terms = bias, scale, has_bias, has_scale, has_residual
    _finish(first, own_out, own_residual, terms, (frame, y, x_), 0)
    _finish(second, own_out, own_residual, terms, (frame + 1, y, x_), 0)
    of_second, of_first = shared.reshape(2, 32, HEIGHT * WIDTH).permute(1, 2, 0).split()
    _finish(of_first, shared_out, shared_residual, terms, (frame, y, x_), 64)
    _finish(of_second, shared_out, shared_residual, terms, (frame + 1, y, x_), 64)


def serves(weight: Tensor) -> bool:
    """`weight` is [filters, taps over frames, 3, 3, input channels]."""
    return weight.shape[:2] == (FILTERS, 3) and weight.shape[4] % _DEPTH == 0


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    out: Tensor,
    residual: Tensor | None,
    scale: Tensor | None = None,
) -> None:
    """Write `conv(x, weight) × scale + bias + residual` to the clips `out`, which have two frames fewer.

    Channels come last in every tensor, and `scale` has a factor for each filter.
    """
    clips, frames, height, width, _ = out.shape
    # Tap by tap, with zeros for the input frame that each output does not read.
    shared = F.pad(weight[64:].flatten(2).transpose(0, 1), (0, 0, 0, 0, 1, 1)).flatten(0, 1)
    weights = [tiles_of(rows, (64, _DEPTH)) for rows in (weight.view(FILTERS, -1), shared)]
    tile = (1, _HEIGHT, _WIDTH)
    for clip in range(clips):
        images = out[clip], (out if residual is None else residual)[clip]
        paired_conv_kernel(
            x.device,
            ceil_div(frames, 2) * ceil_div(height, _HEIGHT) * ceil_div(width, _WIDTH),
            (
                tiles_of(x[clip], (*tile, _DEPTH)),
                *weights,
                *(tiles_of(image, (*tile, filters)) for image in images for filters in (64, 32)),
                out if bias is None else bias,
                out if scale is None else scale,
            ),
            (height, width, padding, *given(bias, scale, residual)),
            (x.shape[4], _HEIGHT, _WIDTH, _DEPTH),
            _WARPS,
            _STAGES,
        )
