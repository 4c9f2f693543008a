"""GEGLU: in the epilogue of its own matmul, with TMA or without, or as a pass after cuBLAS's."""

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, count_sms, tiles_of

_ROWS, _DEPTH, _BAND = 128, 64, 16
_SMALL_DEPTH = 384


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    # A polynomial fitted to log2 of the normal distribution's tail: within 7e-7 at half the cost of erf.
    size = tl.abs(x)
    log2_tail = -0.000496818707 * size + 0.00725774694
    log2_tail = ((log2_tail * size - 0.0522840486) * size - 0.459467531) * size - 1.15104019
    return tl.maximum(x, 0.0) - size * tl.exp2(log2_tail * size - 1.0)


@Kernel
def geglu_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    rows: tl.int32,
    columns: int,
    depth: int,
    SCALED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row_blocks, column_blocks = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    for tile in tl.range(tl.program_id(0), row_blocks * column_blocks, tl.num_programs(0), flatten=True):
        # Bands of rows, so that the tiles in flight share their operands in the L2 cache.
        band_start = tile // (BAND * column_blocks) * BAND
        band_height = tl.minimum(row_blocks - band_start, BAND)
        within = tile % (BAND * column_blocks)
        row, column = (band_start + within % band_height) * ROWS, within // band_height * COLUMNS
        total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            both = weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH)
            total = tl.dot(x.load([row, start]), both.T, total)
        if SCALED:
            line, place = row + tl.arange(0, ROWS)[:, None], tl.arange(0, 2 * COLUMNS)[None, :]
            own = column + place % COLUMNS
            total *= tl.load(column_scales + place // COLUMNS * columns + own, own < columns)
            total *= tl.load(row_scales + line, line < rows)
        value, gate = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        index = column + tl.arange(0, COLUMNS)[None, :]
        value += tl.load(bias + index, index < columns).to(tl.float32)
        gate += tl.load(bias + columns + index, index < columns).to(tl.float32)
        out.store([row, column], (value * gelu(gate)).to(out.dtype))


@triton.jit
def place_in_bands(
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. In bands of rows, the tiles in flight share operands in the L2 cache."""
    band_tiles = BAND * tl.cdiv(columns, COLUMNS)
    band_start, within = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, BAND)
    return (band_start + within % band_height) * ROWS, within // band_height * COLUMNS


@Kernel
def masked_geglu_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, column = place_in_bands(rows, COLUMNS, TILE, TILE // 2, BAND)
    line, place, within = row + tl.arange(0, TILE)[:, None], tl.arange(0, TILE), tl.arange(0, TILE_DEPTH)
    # Each value beside its gate, which leaves both in one thread. Past an edge the last row is read again.
    channel = tl.minimum(column + place // 2, COLUMNS - 1) + place % 2 * COLUMNS
    x += tl.minimum(line, rows - 1).to(tl.int64) * DEPTH + within[None, :]
    weight += channel.to(tl.int64)[None, :] * DEPTH + within[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        exists = start + within < DEPTH
        left, right = tl.load(x + start, exists[None, :], 0.0), tl.load(weight + start, exists[:, None], 0.0)
        total = tl.dot(left, right, total)
    total += tl.load(bias + channel).to(tl.float32)[None, :]
    value, gate = total.reshape(TILE, TILE // 2, 2).split()
    own = column + tl.arange(0, TILE // 2)[None, :]
    tl.store(out + line.to(tl.int64) * COLUMNS + own, value * gelu(gate), (line < rows) & (own < COLUMNS))


@Kernel
def gate_kernel(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    column_blocks = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // column_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < columns)
    value = tl.load(x + row * 2 * columns + column, live).to(tl.float32)
    gate = tl.load(x + (row * 2 + 1) * columns + column, live).to(tl.float32)
    tl.store(out + row * columns + column, value * gate * (0.5 + 0.5 * tl.erf(gate * 0.5**0.5)), live)


def geglu(x: Tensor, weight: Tensor, bias: Tensor, *scales: Tensor) -> Tensor:
    """Project `x` [rows, depth], and gate the first half of the result by the GELU of the second.

    In FP8, `scales` are those of `x`'s rows and of the weight's.
    """
    rows, depth = x.shape
    columns = weight.shape[0] // 2
    out = bias.new_empty((rows, columns))
    block_depth = 2 * _DEPTH if scales and depth > _SMALL_DEPTH else _DEPTH
    # A shallow matmul spends much of its time in the epilogue: two programs on an SM overlap theirs.
    block_columns, warps, stages, residents = (
        (64, 4, 3 + bool(scales), 2) if depth <= _SMALL_DEPTH else (128, 8, 4, 1)
    )
    tiles = ceil_div(rows, _ROWS) * ceil_div(columns, block_columns)
    geglu_kernel(
        x.device,
        min(tiles, residents * count_sms(x.device)),
        (
            tiles_of(x, (_ROWS, block_depth)),
            tiles_of(weight.view(2, columns, depth), (2, block_columns, block_depth)),
            tiles_of(out, (_ROWS, block_columns)),
            bias,
            *(scales or (bias, bias)),
        ),
        (rows,),
        (columns, depth, bool(scales), _ROWS, block_columns, block_depth, _BAND),
        warps,
        stages,
    )
    return out


def geglu_without_tma(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (rows, depth), columns = x.shape, weight.shape[0] // 2
    out, programs = bias.new_empty((rows, columns)), ceil_div(rows, _ROWS) * ceil_div(2 * columns, _ROWS)
    constants = columns, depth, _ROWS, _DEPTH, _BAND
    masked_geglu_kernel(x.device, programs, (x, weight, bias, out), (rows,), constants, warps=4, stages=3)
    return out


def gate(x: Tensor) -> Tensor:
    """Gate the first half of each row of `x` by the GELU of the second."""
    rows, columns = x.shape[0], x.shape[1] // 2
    out = x.new_empty((rows, columns))
    gate_kernel(x.device, ceil_div(rows, 8) * ceil_div(columns, 256), (x, out), (rows,), (columns, 8, 256))
    return out
