"""Flash attention in 8 bits. `ops.quantized_attention` describes the rounding."""

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.attention_operands import Operands, in_operand_order, mean_of, tile_at, tile_in_tokens
from surestep.kernels.launch import Kernel, await_inputs, tiles_of


@triton.jit
def _load(
    tiles: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_TMA: tl.constexpr
) -> tl.tensor:
    return tiles.load([index * ROWS, 0]) if BY_TMA else tl.load(tiles + tile_at(index, ROWS, COLUMNS))


@triton.jit
def _add_tile(
    q: tl.tensor,
    q_scales: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scales: tl.tensor,
    state: tl.tuple,
    live: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The online softmax. `mixed` counts in `unit`, the latest scale of V, to save a multiplication."""
    mixed, peak, total, unit = state
    factor, new_unit = q_scales * tl.load(scales), tl.load(scales + 1)
    scores = tl.dot(q, k.T, out_dtype=tl.int32 if q.dtype == tl.int8 else tl.float32).to(tl.float32)
    highest = tl.max(scores if live is None else tl.where(live, scores, float("-inf")), 1)
    new_peak = tl.maximum(peak, highest * factor)
    # Up to 256, to use FP8's range.
    weights = tl.exp2(scores * factor[:, None] - (new_peak - 8.0)[:, None])
    if live is not None:
        weights = tl.where(live, weights, 0.0)
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    weights = weights if q.dtype == tl.int8 else in_operand_order(weights)
    # Not in the matmul's own accumulator. In FP8, Hopper's is so short that 32,000 keys come out 40% off.
    mixed = mixed * (decay * (unit / new_unit))[:, None] + tl.dot(weights.to(v.dtype), v.T)
    return mixed, new_peak, total, new_unit


@triton.jit
def _attend(
    buffers: tl.tuple,
    sizes: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BY_TMA: tl.constexpr,
) -> None:
    q_tiles, k_tiles, v_tiles, q_scales, kv_scales, v_means, out = buffers
    queries, keys, heads = sizes
    tiles, sequence = tl.cdiv(keys, KEYS), tl.program_id(0) // tl.cdiv(queries, QUERIES)
    q = _load(q_tiles, tl.program_id(0), QUERIES, BLOCK, BY_TMA)
    factors = tl.load(q_scales + tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))
    nothing, one = tl.zeros((QUERIES,), tl.float32), tl.full((), 1.0, tl.float32)
    state = tl.zeros((QUERIES, BLOCK), tl.float32), nothing + float("-inf"), nothing, one
    last = (sequence + 1) * tiles - 1
    for tile in range(sequence * tiles, last):
        k, v = _load(k_tiles, tile, KEYS, BLOCK, BY_TMA), _load(v_tiles, tile, BLOCK, KEYS, BY_TMA)
        state = _add_tile(q, factors, k, v, kv_scales + 2 * tile, state, None)
    k, v = _load(k_tiles, last, KEYS, BLOCK, BY_TMA), _load(v_tiles, last, BLOCK, KEYS, BY_TMA)
    exists = (tiles - 1) * KEYS + tl.arange(0, KEYS)[None, :] < keys
    mixed, _, total, unit = _add_tile(q, factors, k, v, kv_scales + 2 * last, state, exists)
    result = mixed * (unit / total)[:, None] + mean_of(v_means, sequence, HEAD_DIM, BLOCK)
    place, live = tile_in_tokens(queries, heads, heads * HEAD_DIM, HEAD_DIM, BLOCK, QUERIES)
    tl.store(out + place, result, live)


@Kernel
def quantized_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_scales: tl.tensor,
    kv_scales: tl.tensor,
    v_means: tl.tensor,
    out: tl.tensor,
    queries: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    buffers = q, k, v, q_scales, kv_scales, v_means, out
    _attend(buffers, (queries, keys, heads), HEAD_DIM, BLOCK, QUERIES, KEYS, False)


@Kernel
def quantized_tma_attention_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    q_scales: tl.tensor,
    kv_scales: tl.tensor,
    v_means: tl.tensor,
    out: tl.tensor,
    queries: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    buffers = q, k, v, q_scales, kv_scales, v_means, out
    _attend(buffers, (queries, keys, heads), HEAD_DIM, BLOCK, QUERIES, KEYS, True)


def attention(operands: Operands, v_means: Tensor, out: Tensor, keys: int, heads: int, by_tma: bool) -> None:
    (programs, tile_queries, block), tile_keys = operands.q.shape, operands.k.shape[1]
    tiles = [tiles_of(each.flatten(0, 1), each.shape[1:]) if by_tma else each for each in operands[:3]]
    (quantized_tma_attention_kernel if by_tma else quantized_attention_kernel)(
        out.device,
        programs,
        (*tiles, operands.q_scales, operands.kv_scales, v_means, out),
        (out.shape[1], keys, heads),
        (out.shape[2] // heads, block, tile_queries, tile_keys),
        warps=tile_queries // 16,
        stages=3,
    )
