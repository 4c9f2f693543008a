"""The operands of 8-bit attention, with the norm and RoPE of q and k applied on the way."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from surestep.kernels.attention_operands import (
    Operands,
    empty_operands,
    log2_scale_for,
    mean_of,
    store_keys,
    store_values,
)
from surestep.kernels.launch import Kernel, await_inputs, next_power_of_two
from surestep.kernels.quantize import quantize_rows

_SAMPLED_AT_ONCE = 64


@triton.jit
def _norm_heads(
    x: tl.tensor,
    factor: tl.tensor,
    weights: tl.tensor,
    place: tl.tuple,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CENTERS: tl.constexpr,
    STREAMS: tl.constexpr,
) -> tl.tensor:
    """Each row of `x` is one head of one token. `factor` is that of a norm across heads, or else None."""
    is_first, column, has_column = place
    if CENTERS:
        x = tl.where(has_column, x - tl.sum(x, 1, keep_dims=True) / HEAD_DIM, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps) if factor is None else factor
    for term in tl.static_range(1 + CENTERS):
        source = weights + term * STREAMS * WIDTH + column
        weight = tl.load(source, has_column, 0.0)
        if STREAMS == 2:
            weight = tl.where(is_first, weight, tl.load(source + WIDTH, has_column, 0.0))
        x = x * weight if term == 0 else x + weight
    return x


@triton.jit
def _rope(
    x: tl.tensor,
    tables: tl.tuple,
    place: tl.tuple,
    HEAD_DIM: tl.constexpr,
    STREAMS: tl.constexpr,
    ROPES: tl.constexpr,
) -> tl.tensor:
    """`ROPES` has a bit for each stream that has tables. The second stream starts at `split`."""
    if ROPES:
        cosines, sines, later_cosines, later_sines, split = tables
        row, channel, live = place
        angle = row.to(tl.int64) * HEAD_DIM + channel
        cosines, sines = cosines + angle, sines + angle
        if STREAMS == 2:
            is_first, later = row < split, (row - split).to(tl.int64) * HEAD_DIM + channel
            cosines = tl.where(is_first, cosines, later_cosines + later)
            sines = tl.where(is_first, sines, later_sines + later)
            if ROPES != 3:
                live &= is_first if ROPES == 1 else ~is_first
        real, imaginary = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        rotated = tl.join(-imaginary, real).reshape(x.shape)
        x = x * tl.load(cosines, live, 1.0) + rotated * tl.load(sines, live, 0.0)
    return x


@Kernel
def norm_queries_kernel(
    joint: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    later_cosines: tl.tensor,
    later_sines: tl.tensor,
    k_factors: tl.tensor,
    q_tiles: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    split: tl.int32,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    CENTERS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROPES: tl.constexpr,
    log2_scale: float,
    IS_INT8: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One token, since each query has its own scale. For a norm across heads, it finds K's factor too."""
    await_inputs(OVERLAP)
    padded = tl.cdiv(rows, QUERIES) * QUERIES
    sample, row = (tl.program_id(0) // padded).to(tl.int64), tl.program_id(0) % padded
    token, head = sample * rows + row, tl.arange(0, HEAD_BLOCK)[:, None]
    # Every thread loads its own weights: a single row of them would have to go through shared memory.
    channel = tl.arange(0, BLOCK)[None, :].broadcast_to(HEAD_BLOCK, BLOCK)
    column, live = head * HEAD_DIM + channel, (head < HEADS) & (channel < HEAD_DIM) & (row < rows)
    joint += token * (3 * HEADS * HEAD_DIM) + column
    x = tl.load(joint, live, 0.0).to(tl.float32)
    if ACROSS_HEADS:
        k = tl.load(joint + HEADS * HEAD_DIM, live, 0.0).to(tl.float32)
        tl.store(k_factors + token, tl.rsqrt(tl.sum(k * k) / (HEADS * HEAD_DIM) + eps), row < rows)
        factor = tl.rsqrt(tl.sum(x * x) / (HEADS * HEAD_DIM) + eps)
        place = row < split, column, live
        x = _norm_heads(x, factor, weights, place, eps, HEADS * HEAD_DIM, HEAD_DIM, CENTERS, STREAMS)
    else:
        place = row < split, channel, live
        x = _norm_heads(x, None, weights, place, eps, HEAD_DIM, HEAD_DIM, CENTERS, STREAMS)
    tables = cosines, sines, later_cosines, later_sines, split
    x, scale = quantize_rows(_rope(x, tables, (row, channel, live), HEAD_DIM, STREAMS, ROPES), live, IS_INT8)
    query = (sample * HEADS + head) * padded + row
    tl.store(q_tiles + query * BLOCK + channel, x, head < HEADS)
    tl.store(scales + query, scale * log2_scale, head < HEADS)


@triton.jit
def _normed_keys(
    inputs: tl.tuple,
    place: tl.tuple,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    CENTERS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROPES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some rows of one head, and which of them exist."""
    joint, weights, tables, k_factors, rows, eps = inputs
    sample, head, row = place
    token, channel = sample.to(tl.int64) * rows + row, tl.arange(0, BLOCK)[None, :]
    column, live = head * HEAD_DIM + channel, (row < rows) & (channel < HEAD_DIM)
    x = tl.load(joint + (3 * token + 1) * (HEADS * HEAD_DIM) + column, live, 0.0).to(tl.float32)
    if ACROSS_HEADS:
        factor = tl.load(k_factors + token, row < rows, 0.0)
        within = row < tables[4], column, channel < HEAD_DIM
        x = _norm_heads(x, factor, weights, within, eps, HEADS * HEAD_DIM, HEAD_DIM, CENTERS, STREAMS)
    else:
        within = row < tables[4], channel, channel < HEAD_DIM
        x = _norm_heads(x, None, weights, within, eps, HEAD_DIM, HEAD_DIM, CENTERS, STREAMS)
    return _rope(x, tables, (row, channel, live), HEAD_DIM, STREAMS, ROPES), live


@Kernel
def key_means_kernel(
    joint: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    later_cosines: tl.tensor,
    later_sines: tl.tensor,
    k_factors: tl.tensor,
    k_means: tl.tensor,
    rows: tl.int32,
    split: tl.int32,
    step: tl.int32,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    CENTERS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROPES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One head's mean over every `step`th key, after the norm and RoPE."""
    await_inputs(OVERLAP)
    sequence, count = tl.program_id(0), tl.cdiv(rows, step)
    inputs = joint, weights, (cosines, sines, later_cosines, later_sines, split), k_factors, rows, eps
    total = tl.zeros((KEYS, BLOCK), tl.float32)
    for start in range(0, count, KEYS):
        place = sequence // HEADS, sequence % HEADS, (start + tl.arange(0, KEYS)[:, None]) * step
        x, live = _normed_keys(inputs, place, HEADS, HEAD_DIM, BLOCK, ACROSS_HEADS, CENTERS, STREAMS, ROPES)
        total += tl.where(live, x, 0.0)
    channel = tl.arange(0, BLOCK)
    tl.store(
        k_means + sequence.to(tl.int64) * HEAD_DIM + channel, tl.sum(total, 0) / count, channel < HEAD_DIM
    )


@Kernel
def norm_keys_kernel(
    joint: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    later_cosines: tl.tensor,
    later_sines: tl.tensor,
    k_factors: tl.tensor,
    k_means: tl.tensor,
    v_means: tl.tensor,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    split: tl.int32,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    CENTERS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROPES: tl.constexpr,
    IS_INT8: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Heads run side by side, so that they find RoPE's tables, four times their keys' bytes, in L2."""
    await_inputs(OVERLAP)
    tiles, head, group = tl.cdiv(rows, KEYS), tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    sample, row = group // tiles, group % tiles * KEYS + tl.arange(0, KEYS)[:, None]
    sequence = sample * HEADS + head
    tile = sequence * tiles + group % tiles

    inputs = joint, weights, (cosines, sines, later_cosines, later_sines, split), k_factors, rows, eps
    place = sample, head, row
    x, live = _normed_keys(inputs, place, HEADS, HEAD_DIM, BLOCK, ACROSS_HEADS, CENTERS, STREAMS, ROPES)
    # Before K's peak, which waits for all warps, so that one wait for memory serves both.
    v = joint + ((3 * (sample.to(tl.int64) * rows + row) + 2) * HEADS + head) * HEAD_DIM
    y = tl.load(v + tl.arange(0, BLOCK)[None, :], live, 0.0)
    store_keys(x - mean_of(k_means, sequence, HEAD_DIM, BLOCK), live, k_tiles, scales, tile, IS_INT8)
    store_values(y - mean_of(v_means, sequence, HEAD_DIM, BLOCK), live, v_tiles, scales, tile, IS_INT8)


def norm_and_quantize(
    joint: Tensor,
    norms: Sequence[tuple[Tensor, Tensor | None, float]],
    ropes: Sequence[tuple[Tensor, Tensor] | None],
    split: int,
    v_means: Tensor,
    step: int,
    heads: int,
    dtype: torch.dtype,
    tile: tuple[int, int],
) -> Operands:
    """`joint` is contiguous, and has q, k and v side by side. Its second stream, if any, starts at `split`.

    Each stream has q's and k's `norms`, which are all of one kind, and its `ropes`. K loses its mean over
    every `step`th key.
    """
    (samples, rows, _), (gamma, beta, eps), head_dim = joint.shape, norms[0], joint.shape[2] // (3 * heads)
    out = empty_operands(joint.chunk(3, 2)[0], rows, heads, dtype, tile)
    block, head_block, is_int8 = out.q.shape[2], next_power_of_two(heads), dtype == torch.int8
    # For each of q and k, the streams' gammas and then their betas.
    terms = [norm[term] for side in (norms[::2], norms[1::2]) for term in (0, 1) for norm in side]
    q_weights, k_weights = torch.stack([term for term in terms if isinstance(term, Tensor)]).chunk(2)
    k_factors, k_means = v_means.new_empty((samples, rows)), torch.empty_like(v_means)
    given = [tuple(table.float().contiguous() for table in rope) for rope in ropes if rope]
    shared = (*given[0], *given[-1], k_factors) if given else (k_factors,) * 5
    rope_bits = sum(1 << index for index, rope in enumerate(ropes) if rope)
    form = eps, heads, head_dim, block, len(gamma) > head_dim, beta is not None, len(ropes), rope_bits
    norm_queries_kernel(
        joint.device,
        out.q_scales.numel() // heads,
        (joint, q_weights, *shared, out.q, out.q_scales),
        (rows, split),
        (*form, log2_scale_for(head_dim), is_int8, head_block, tile[0]),
        warps=4 if head_block * block <= 4096 else 8,
    )
    key_means_kernel(
        joint.device,
        samples * heads,
        (joint, k_weights, *shared, k_means),
        (rows, split, step),
        (*form, _SAMPLED_AT_ONCE),
        warps=16,
    )
    norm_keys_kernel(
        joint.device,
        len(out.k),
        (joint, k_weights, *shared, k_means, v_means, out.k, out.v, out.kv_scales),
        (rows, split),
        (*form, is_int8, tile[1]),
        warps=8,
    )
    return out
