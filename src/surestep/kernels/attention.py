"""Attention along one axis of strided rows, with scores and sums in fp32."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _load_head(
    rows: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, live & (column < WIDTH), 0.0)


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
    WIDTH: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Rows are [sample, position, lane], and attention runs along position. A head's columns are taken as a
    # front and a back block, since widths such as 40 and 160 are far from a power of two.
    await_inputs(OVERLAP)
    blocks = tl.cdiv(queries, QUERIES)
    sequence = tl.program_id(0) // blocks
    head = sequence % heads * WIDTH
    lane = sequence // heads % lanes
    sample = (sequence // heads // lanes).to(tl.int64)
    query = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES)[:, None]
    query_row = (sample * queries + query) * lanes + lane
    asked = query < queries

    q_front = _load_head(q + query_row * q_stride + head, asked, 0, FRONT, WIDTH)
    front = tl.zeros((QUERIES, FRONT), tl.float32)
    if BACK:
        q_back = _load_head(q + query_row * q_stride + head, asked, FRONT, BACK, WIDTH)
        back = tl.zeros((QUERIES, BACK), tl.float32)
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    for start in range(0, keys, KEYS):
        key = start + tl.arange(0, KEYS)
        offset = ((sample * keys + key[:, None]) * lanes + lane) * kv_stride + head
        live = key[:, None] < keys
        scores = tl.dot(q_front, _load_head(k + offset, live, 0, FRONT, WIDTH).T)
        if BACK:
            scores = tl.dot(q_back, _load_head(k + offset, live, FRONT, BACK, WIDTH).T, scores)
        if start + KEYS > keys:
            scores = tl.where(key[None, :] < keys, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # Subtract before scaling: at huge scores a fused multiply-add would leave a large remainder.
        weights = tl.exp2((scores - new_peak[:, None]) * log2_scale)
        decay = tl.exp2((peak - new_peak) * log2_scale)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        weights = weights.to(v.dtype.element_ty)
        front = tl.dot(weights, _load_head(v + offset, live, 0, FRONT, WIDTH), front * decay[:, None])
        if BACK:
            back = tl.dot(weights, _load_head(v + offset, live, FRONT, BACK, WIDTH), back * decay[:, None])

    out += query_row * (heads * WIDTH) + head
    inverse = 1.0 / total[:, None]
    column = tl.arange(0, FRONT)[None, :]
    tl.store(out + column, front * inverse, asked & (column < WIDTH))
    if BACK:
        back_column = FRONT + tl.arange(0, BACK)[None, :]
        tl.store(out + back_column, back * inverse, asked & (back_column < WIDTH))


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, lanes: int, tiling: Tiling) -> Tensor:
    """Attend within [samples, positions × lanes, heads × width] tensors whose rows are evenly spaced."""
    samples, rows, channels = q.shape
    width, queries = channels // heads, rows // lanes
    front = max(16, next_power_of_two(width + 1) // 2)
    back = max(16, next_power_of_two(width - front)) if width > front else 0
    out = q.new_empty(q.shape)
    attention_kernel(
        q.device,
        samples * lanes * heads * ceil_div(queries, tiling.queries),
        (q, k, v, out),
        (queries, k.shape[1] // lanes, lanes, heads),
        (q.stride(1), k.stride(1), math.log2(math.e) * width**-0.5, width, front, back, *tiling[:2]),
        tiling.warps,
        tiling.stages,
    )
    return out
