"""Attention over few keys, along one axis of strided rows, with scores and sums in fp32."""

import math

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two

_KEYS = 32


@Kernel
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    queries: tl.int32,
    keys: tl.int32,
    lanes: tl.int32,
    heads: tl.int32,
    q_stride: int,
    kv_stride: int,
    log2_scale: float,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Rows are [sample, position, lane], and attention runs along position.
    await_inputs(OVERLAP)
    blocks = tl.cdiv(queries, QUERIES)
    sequence = tl.program_id(0) // blocks
    lane = sequence // heads % lanes
    sample = (sequence // heads // lanes).to(tl.int64)
    in_head = tl.arange(0, BLOCK)[None, :] < HEAD_DIM
    column = sequence % heads * HEAD_DIM + tl.arange(0, BLOCK)[None, :]
    query = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES)[:, None]
    query_row = (sample * queries + query) * lanes + lane
    query_mask = (query < queries) & in_head

    queries_tile = tl.load(q + query_row * q_stride + column, query_mask, 0.0)
    mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    for start in range(0, keys, KEYS):
        key = start + tl.arange(0, KEYS)
        offset = ((sample * keys + key[:, None]) * lanes + lane) * kv_stride + column
        live = (key[:, None] < keys) & in_head
        scores = tl.dot(queries_tile, tl.load(k + offset, live, 0.0).T)
        scores = tl.where(key[None, :] < keys, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # Subtract before scaling: at huge scores a fused multiply-add would leave a large remainder.
        weights = tl.exp2((scores - new_peak[:, None]) * log2_scale)
        decay = tl.exp2((peak - new_peak) * log2_scale)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype.element_ty), tl.load(v + offset, live, 0.0), mixed * decay[:, None])
    tl.store(out + query_row * (heads * HEAD_DIM) + column, mixed * (1.0 / total[:, None]), query_mask)


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, lanes: int | None) -> Tensor:
    """See `ops.attention`. Rows are evenly spaced, and alike in `k` and `v`."""
    samples, rows, channels = q.shape
    head_dim = channels // heads
    block_queries, warps, stages = (64, 4, 2) if lanes is None else (32, 1 if head_dim <= 64 else 4, 1)
    lanes = lanes or 1
    queries = rows // lanes
    out = q.new_empty(q.shape)
    attention_kernel(
        q.device,
        samples * lanes * heads * ceil_div(queries, block_queries),
        (q, k, v, out),
        (queries, k.shape[1] // lanes, lanes, heads),
        (
            *(q.stride(1), k.stride(1), math.log2(math.e) * head_dim**-0.5),
            *(head_dim, max(16, next_power_of_two(head_dim)), block_queries, _KEYS),
        ),
        warps,
        stages,
    )
    return out
