"""A linear layer's matrix product, with GEGLU or the residual in its epilogue. Needs Hopper's copy engine."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, card, ceil_div, tiles_of


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    residents: int  # programs kept on each processor; 0 launches one for each tile


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    # A polynomial fitted to log2 of the normal distribution's tail: within 7e-7 at half the cost of erf.
    size = tl.abs(x)
    log2_tail = -0.000496818707 * size + 0.00725774694
    log2_tail = ((log2_tail * size - 0.0522840486) * size - 0.459467531) * size - 1.15104019
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) - size * tl.exp2(log2_tail * size - 1.0)


@triton.jit
def _place(tile, row_blocks, column_blocks):
    # Bands of rows, so that the tiles in flight share operands in the L2 cache.
    BAND: tl.constexpr = 16
    first = tile // (BAND * column_blocks) * BAND
    height = tl.minimum(row_blocks - first, BAND)
    within = tile % (BAND * column_blocks)
    return first + within % height, within // height


@triton.jit
def _geglu_tile(x, weight, out, bias, tile, rows, columns, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row, column = _place(tile, tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS))
    row, column = row * ROWS, column * COLUMNS
    total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        total = tl.dot(x.load([row, start]), weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH).T, total)
    value, gate = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    index = column + tl.arange(0, COLUMNS)[None, :]
    value += tl.load(bias + index, index < columns).to(tl.float32)
    gate += tl.load(bias + columns + index, index < columns).to(tl.float32)
    out.store([row, column], (value * gelu(gate)).to(out.dtype))


@Kernel
def geglu_kernel(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, bias: tl.tensor,
    rows: tl.int32, columns: int, depth: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RESIDENTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    if RESIDENTS:
        tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=RESIDENTS > 0):
            _geglu_tile(x, weight, out, bias, tile, rows, columns, depth, ROWS, COLUMNS, DEPTH)
    else:
        _geglu_tile(x, weight, out, bias, tl.program_id(0), rows, columns, depth, ROWS, COLUMNS, DEPTH)


def geglu(x: Tensor, weight: Tensor, bias: Tensor, tiling: Tiling) -> Tensor:
    rows, depth = x.shape
    columns = weight.shape[0] // 2
    out = x.new_empty((rows, columns))
    tiles = ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    geglu_kernel(
        x.device,
        min(tiles, abs(tiling.residents) * card(x.device).processors or tiles),
        (tiles_of(x, (tiling.rows, tiling.depth)), tiles_of(weight.view(2, columns, depth), (2, tiling.columns, tiling.depth)),
         tiles_of(out, (tiling.rows, tiling.columns)), bias),
        (rows,), (columns, depth, *tiling[:3], tiling.residents), tiling.warps, tiling.stages)
    return out


@Kernel
def linear_kernel(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, residual: tl.tensor_descriptor, bias: tl.tensor,
    rows: tl.int32, columns: int, depth: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    column_blocks = tl.cdiv(columns, COLUMNS)
    row, column = tl.program_id(0) // column_blocks * ROWS, tl.program_id(0) % column_blocks * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        total = tl.dot(x.load([row, start]), weight.load([column, start]).T, total)
    index = column + tl.arange(0, COLUMNS)[None, :]
    total += tl.load(bias + index, index < columns).to(tl.float32)
    if residual is not None:
        total += residual.load([row, column]).to(tl.float32)
    out.store([row, column], total.to(out.dtype))


def linear(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, tiling: Tiling) -> Tensor:
    rows, depth = x.shape
    columns = weight.shape[0]
    out = x.new_empty((rows, columns))
    linear_kernel(
        x.device, ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns),
        (tiles_of(x, (tiling.rows, tiling.depth)), tiles_of(weight, (tiling.columns, tiling.depth)),
         tiles_of(out, (tiling.rows, tiling.columns)), None if residual is None else tiles_of(residual, (tiling.rows, tiling.columns)), bias),
        (rows,), (columns, depth, *tiling[:3]), tiling.warps, tiling.stages)
    return out
