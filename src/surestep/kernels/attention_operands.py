"""Round q, k and v to 8 bits, in the contiguous tiles that `quantized_attention` reads."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two
from surestep.kernels.quantize import quantize_rows


class Operands(NamedTuple):
    """Each of the first three is [tiles, rows, columns]. V's tiles are transposed, as 8-bit matmuls need."""

    q: Tensor
    k: Tensor
    v: Tensor
    # One for each query, which includes the softmax's; and K's and V's for each of their tiles.
    q_scales: Tensor
    kv_scales: Tensor


@triton.jit
def tile_in_tokens(
    rows: tl.tensor,
    heads: tl.tensor,
    stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's rows of one head, and which of them exist."""
    tiles, channel = tl.cdiv(rows, ROWS), tl.arange(0, BLOCK)[None, :]
    sequence, row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = ((sequence // heads).to(tl.int64) * rows + row) * stride + sequence % heads * HEAD_DIM + channel
    return offsets, (row < rows) & (channel < HEAD_DIM)


@triton.jit
def tile_at(index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Offsets among contiguous tiles."""
    within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.cast(index, tl.int64) * (ROWS * COLUMNS) + within


@triton.jit
def mean_of(means: tl.tensor, sequence: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(means + sequence.to(tl.int64) * HEAD_DIM + channel, channel < HEAD_DIM, 0.0)


@triton.jit
def in_operand_order(x: tl.tensor) -> tl.tensor:
    """Reorders the keys so that each thread already holds the scores that an 8-bit matmul wants from it."""
    split = x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2)
    return split.permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def store_keys(
    x: tl.tensor,
    live: tl.tensor,
    k_tiles: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,
    IS_INT8: tl.constexpr,
) -> None:
    levels, scale = quantize_rows(x.reshape(x.numel), live.reshape(x.numel), IS_INT8)
    tl.store(k_tiles + tile_at(tile, x.shape[0], x.shape[1]), levels.reshape(x.shape))
    tl.store(scales + 2 * tile, scale)


@triton.jit
def store_values(
    x: tl.tensor,
    live: tl.tensor,
    v_tiles: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,
    IS_INT8: tl.constexpr,
) -> None:
    x = tl.where(live, x, 0.0)
    # The attention divides one tile's scale by the next, which must stay far from overflow.
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-10) / 448.0
    y = (x * (1.0 / scale)).T
    tl.store(v_tiles + tile_at(tile, x.shape[1], x.shape[0]), y if IS_INT8 else in_operand_order(y))
    tl.store(scales + 2 * tile + 1, scale)


@Kernel
def quantize_queries_kernel(
    q: tl.tensor,
    q_tiles: tl.tensor,
    scales: tl.tensor,
    queries: tl.int32,
    heads: tl.int32,
    stride: int,
    log2_scale: float,
    IS_INT8: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    source, live = tile_in_tokens(queries, heads, stride, HEAD_DIM, BLOCK, QUERIES)
    x, scale = quantize_rows(tl.load(q + source, live, 0.0).to(tl.float32), live, IS_INT8)
    tl.store(q_tiles + tile_at(tl.program_id(0), QUERIES, BLOCK), x)
    tl.store(scales + tile_at(tl.program_id(0), QUERIES, 1), scale * log2_scale)


@Kernel
def quantize_keys_kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_means: tl.tensor,
    v_means: tl.tensor,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    scales: tl.tensor,
    keys: tl.int32,
    heads: tl.int32,
    k_stride: int,
    v_stride: int,
    IS_INT8: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    tile = tl.program_id(0)
    sequence = tile // tl.cdiv(keys, KEYS)

    source, live = tile_in_tokens(keys, heads, k_stride, HEAD_DIM, BLOCK, KEYS)
    x = tl.load(k + source, live, 0.0) - mean_of(k_means, sequence, HEAD_DIM, BLOCK)
    store_keys(x, live, k_tiles, scales, tile, IS_INT8)

    source, live = tile_in_tokens(keys, heads, v_stride, HEAD_DIM, BLOCK, KEYS)
    y = tl.load(v + source, live, 0.0) - mean_of(v_means, sequence, HEAD_DIM, BLOCK)
    store_values(y, live, v_tiles, scales, tile, IS_INT8)


def quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    means: tuple[Tensor, Tensor],
    heads: int,
    dtype: torch.dtype,
    tile: tuple[int, int],
) -> Operands:
    """Rows are evenly spaced. K's and V's `means` are [samples, channels]. With INT8, V keeps its dtype."""
    queries, keys, head_dim, is_int8 = q.shape[1], k.shape[1], q.shape[2] // heads, dtype == torch.int8
    out = empty_operands(q, keys, heads, dtype, tile)
    (q_tiles, tile_queries, block), (kv_tiles, tile_keys, _) = out.q.shape, out.k.shape
    quantize_queries_kernel(
        q.device,
        q_tiles,
        (q, out.q, out.q_scales),
        (queries, heads),
        (q.stride(1), log2_scale_for(head_dim), is_int8, head_dim, block, tile_queries),
        warps=8,
    )
    quantize_keys_kernel(
        q.device,
        kv_tiles,
        (k, v, *means, out.k, out.v, out.kv_scales),
        (keys, heads),
        (k.stride(1), v.stride(1), is_int8, head_dim, block, tile_keys),
        warps=16 if block > 64 else 8,
    )
    return out


def empty_operands(q: Tensor, keys: int, heads: int, dtype: torch.dtype, tile: tuple[int, int]) -> Operands:
    (samples, queries, channels), (tile_queries, tile_keys) = q.shape, tile
    block = max(32, next_power_of_two(channels // heads))
    q_tiles, kv_tiles = (
        samples * heads * ceil_div(*each) for each in ((queries, tile_queries), (keys, tile_keys))
    )
    return Operands(
        q.new_empty((q_tiles, tile_queries, block), dtype=dtype),
        q.new_empty((kv_tiles, tile_keys, block), dtype=dtype),
        q.new_empty((kv_tiles, block, tile_keys), dtype=q.dtype if dtype == torch.int8 else dtype),
        q.new_empty((q_tiles, tile_queries), dtype=torch.float32),
        q.new_empty((kv_tiles, 2), dtype=torch.float32),
    )


def log2_scale_for(head_dim: int) -> float:
    return math.log2(math.e) * head_dim**-0.5
