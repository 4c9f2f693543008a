"""A matmul in INT8, with the scales, the bias and GEGLU in its epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels import launch
from surestep.kernels.geglu import gelu, place_in_bands
from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, tiles_of


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_LARGE = Tile(256, 128, 128, warps=8, stages=3)
# For the 99 KiB of shared memory that GeForce cards have.
_SHALLOW = Tile(256, 128, 64, warps=8, stages=3)
# Reading the weight takes all the time, so there must be programs for every SM.
_FEW_ROWS = Tile(16, 64, 256, warps=4, stages=3)
_BAND = 8


@triton.jit
def _scaled(
    total: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    line: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    result = (
        total.to(tl.float32) * tl.load(column_scales + channel)[None, :] * tl.load(row_scales + line)[:, None]
    )
    return result + tl.load(bias + channel, (channel >= 0) & (has_bias > 0), 0.0).to(tl.float32)[None, :]


@triton.jit
def _store(
    out: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
) -> None:
    line, channel = (
        row + tl.arange(0, result.shape[0])[:, None],
        column + tl.arange(0, result.shape[1])[None, :],
    )
    tl.store(out + line.to(tl.int64) * stride + channel, result, (line < rows) & (channel < columns))


@Kernel
def int8_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    has_bias: tl.int32,
    columns: int,
    depth: int,
    out_stride: int,
    GATES: tl.constexpr,
    IS_EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, column = place_in_bands(rows, columns, ROWS, COLUMNS // 2 if GATES else COLUMNS, BAND)
    # Past an edge the last row is read again, which spares the loop its masks.
    line, place = tl.minimum(row + tl.arange(0, ROWS), rows - 1), tl.arange(0, COLUMNS)
    if GATES:  # Each value beside its gate, which leaves both in one thread.
        channel = tl.minimum(column + place // 2, columns - 1) + place % 2 * columns
    else:
        channel = tl.minimum(column + place, columns - 1)
    within = tl.arange(0, DEPTH)
    x += line.to(tl.int64)[:, None] * depth + within[None, :]
    weight += channel.to(tl.int64)[None, :] * depth + within[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, depth, DEPTH):
        if IS_EVEN:
            left, right = tl.load(x + start), tl.load(weight + start)
        else:
            exists = start + within < depth
            left, right = tl.load(x + start, exists[None, :], 0), tl.load(weight + start, exists[:, None], 0)
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    result = _scaled(total, row_scales, column_scales, bias, has_bias, line, channel)
    if GATES:
        value, gate = result.reshape(ROWS, COLUMNS // 2, 2).split()
        result = value * gelu(gate)
    _store(out, result, row, column, rows, columns, out_stride)


@Kernel
def int8_tma_matmul_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    has_bias: tl.int32,
    columns: int,
    depth: int,
    out_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, column = place_in_bands(rows, columns, ROWS, COLUMNS, BAND)
    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, depth, DEPTH):
        total = tl.dot(x.load([row, start]), weight.load([column, start]).T, total, out_dtype=tl.int32)
    line = tl.minimum(row + tl.arange(0, ROWS), rows - 1)
    channel = tl.minimum(column + tl.arange(0, COLUMNS), columns - 1)
    result = _scaled(total, row_scales, column_scales, bias, has_bias, line, channel)
    _store(out, result, row, column, rows, columns, out_stride)


def matmul(
    x: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    column_scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    *,
    gates: bool = False,
    few_rows: bool = False,
    by_tma: bool = False,
) -> None:
    """All are contiguous, but `out` may be some columns of a wider matrix. `by_tma` excludes the other two.

    With `gates`, `out` is the first half of the result times the GELU of the second.
    """
    (rows, columns), depth = out.shape, x.shape[1]
    tile = _FEW_ROWS if few_rows else _LARGE if launch.has_large_shared_memory(x.device) else _SHALLOW
    programs = ceil_div(rows, tile.rows) * ceil_div(len(weight), tile.columns)
    if by_tma:
        operands = tiles_of(x, (tile.rows, tile.depth)), tiles_of(weight, (tile.columns, tile.depth))
    else:
        operands = x, weight
    switches = () if by_tma else (gates, depth % tile.depth == 0)
    (int8_tma_matmul_kernel if by_tma else int8_matmul_kernel)(
        x.device,
        programs,
        (*operands, row_scales, column_scales, out if bias is None else bias, out),
        (rows, *given(bias)),
        (columns, depth, out.stride(0), *switches, tile.rows, tile.columns, tile.depth, _BAND),
        tile.warps,
        tile.stages,
    )
