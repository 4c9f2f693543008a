"""`quantized_attention` in FP8 with warp specialization, written in Gluon, which no interpreter runs.

One warp loads K and V. Two warpgroups read each tile, each for 64 queries and at its own pace, so that
one's softmax runs beside another's matmuls.
"""

from functools import cache, partial
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from surestep.kernels.attention_operands import Operands, in_operand_order
from surestep.kernels.launch import Kernel, await_inputs, ceil_div

# A third warpgroup would not have the registers.
_GROUPS = gl.constexpr(2)
_STAGES = 4
# Triton has renamed it since 3.6.
_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def _layout_of_sums(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _load(descriptors: tl.tuple, shared: tl.tuple, tiles: tl.tuple) -> None:
    q, k, v = descriptors
    q_tiles, k_tiles, v_tiles, q_ready, ready, free = shared
    sequence, first_query_tile, query_tiles, key_tiles = tiles
    STAGES: tl.constexpr = k_tiles.shape[0]
    mbarrier.expect(q_ready, _GROUPS * q.block_type.nbytes)
    for group in gl.static_range(_GROUPS):
        row = (sequence * query_tiles + first_query_tile + group) * q.block_type.shape[0]
        _start_load(q, [row, 0], q_ready, q_tiles.index(group))
    for index in range(key_tiles):
        stage, tile = index % STAGES, sequence * key_tiles + index
        mbarrier.wait(free.index(stage), (index // STAGES & 1) ^ 1)
        arrived = ready.index(stage)
        mbarrier.expect(arrived, k.block_type.nbytes + v.block_type.nbytes)
        _start_load(k, [tile * k.block_type.shape[0], 0], arrived, k_tiles.index(stage))
        _start_load(v, [tile * v.block_type.shape[0], 0], arrived, v_tiles.index(stage))


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, shared: tl.tuple, index: tl.tensor) -> tl.tensor:
    _, k_tiles, _, _, ready, _ = shared
    STAGES: tl.constexpr = k_tiles.shape[0]
    mbarrier.wait(ready.index(index % STAGES), index // STAGES & 1)
    nothing = gl.full((q.shape[0], k_tiles.shape[1]), 0.0, gl.float32, _layout_of_sums(k_tiles.shape[1]))
    k = k_tiles.index(index % STAGES).permute((1, 0))
    return hopper.warpgroup_mma(q, k, nothing, use_acc=False, is_async=True)


@gluon.jit
def _add_tile(
    q: gl.shared_memory_descriptor,
    shared: tl.tuple,
    index: tl.tensor,
    scores: tl.tensor,
    factor: tl.tensor,
    new_unit: tl.tensor,
    state: tl.tuple,
    live: tl.tensor,
) -> tl.tuple:
    """As in `quantized_attention`. It returns the next tile's scores too, unless `live` marks the last."""
    _, _, v_tiles, _, _, free = shared
    mixed, peak, total, unit = state
    stage = index % v_tiles.shape[0]
    highest = gl.max(scores if live is None else gl.where(live, scores, float("-inf")), 1)
    new_peak = gl.maximum(peak, highest * factor)
    weights = gl.exp2(scores * factor[:, None] - (new_peak - 8.0)[:, None])
    if live is not None:
        weights = gl.where(live, weights, 0.0)
    OPERAND: tl.constexpr = gl.DotOperandLayout(0, mixed.type.layout, 4)
    rounded = gl.convert_layout(in_operand_order(weights), OPERAND, assert_trivial=True).to(v_tiles.dtype)
    decay = gl.exp2(peak - new_peak)
    total = total * decay + gl.sum(weights, 1)
    kept = gl.convert_layout(decay * (unit / new_unit), gl.SliceLayout(1, mixed.type.layout))
    v = v_tiles.index(stage).permute((1, 0))
    pending = hopper.warpgroup_mma(rounded, v, gl.zeros_like(mixed), use_acc=False, is_async=True)
    if live is None:
        next_scores = _start_scores(q, shared, index + 1)
    added = hopper.warpgroup_mma_wait(1 if live is None else 0, (pending,))
    mbarrier.arrive(free.index(stage))
    mixed = mixed * kept[:, None] + added
    if live is None:
        scores = hopper.warpgroup_mma_wait(0, (next_scores,))
    return scores, (mixed, new_peak, total, new_unit)


@gluon.jit
def _attend(
    buffers: tl.tuple,
    shared: tl.tuple,
    tiles: tl.tuple,
    sizes: tl.tuple,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    q_scales, kv_scales, v_means, out = buffers
    q_tiles, k_tiles, _, q_ready, _, _ = shared
    sequence, first_query_tile, query_tiles, key_tiles = tiles
    queries, keys, heads = sizes
    QUERIES: tl.constexpr = q_tiles.shape[1]
    KEYS: tl.constexpr = k_tiles.shape[1]
    BLOCK: tl.constexpr = k_tiles.shape[2]
    SCORES: tl.constexpr = _layout_of_sums(KEYS)
    MIXED: tl.constexpr = _layout_of_sums(BLOCK)

    first_row = (first_query_tile + GROUP) * QUERIES
    row = first_row + gl.arange(0, QUERIES, gl.SliceLayout(1, SCORES))
    factors = gl.load(q_scales + sequence.to(gl.int64) * query_tiles * QUERIES + row, row < queries, 1.0)
    kv_scales += 2 * sequence.to(gl.int64) * key_tiles
    k_scale, v_scale = gl.load(kv_scales), gl.load(kv_scales + 1)
    nothing = gl.zeros_like(factors)
    state = gl.zeros((QUERIES, BLOCK), gl.float32, MIXED), nothing + float("-inf"), nothing, v_scale
    q = q_tiles.index(GROUP)
    mbarrier.wait(q_ready, 0)
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(q, shared, gl.to_tensor(0)),))
    for index in range(key_tiles - 1):
        next_k_scale, next_v_scale = gl.load(kv_scales + 2 * index + 2), gl.load(kv_scales + 2 * index + 3)
        scores, state = _add_tile(q, shared, index, scores, factors * k_scale, v_scale, state, None)
        k_scale, v_scale = next_k_scale, next_v_scale
    last = key_tiles - 1
    exists = last * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] < keys
    scores, state = _add_tile(q, shared, last, scores, factors * k_scale, v_scale, state, exists)

    mixed, _, total, unit = state
    channel = gl.arange(0, BLOCK, gl.SliceLayout(0, MIXED))[None, :]
    result = mixed * gl.convert_layout(unit / total, gl.SliceLayout(1, MIXED))[:, None]
    result += gl.load(v_means + sequence.to(gl.int64) * HEAD_DIM + channel, channel < HEAD_DIM, 0.0)
    query = first_row + gl.arange(0, QUERIES, gl.SliceLayout(1, MIXED))[:, None]
    place = (((sequence // heads).to(gl.int64) * queries + query) * heads + sequence % heads) * HEAD_DIM
    gl.store(out + place + channel, result.to(out.dtype.element_ty), (query < queries) & (channel < HEAD_DIM))


@gluon.jit
def _room_for(tiles: tl.tensor_descriptor, COUNT: tl.constexpr) -> gl.shared_memory_descriptor:
    ROWS: tl.constexpr = tiles.block_type.shape[0]
    return gl.allocate_shared_memory(tiles.dtype, [COUNT, ROWS, tiles.block_type.shape[1]], tiles.layout)


@partial(Kernel, jit=gluon.jit)
def quantized_gluon_attention_kernel(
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
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    query_tiles, key_tiles = gl.cdiv(queries, q.block_type.shape[0]), gl.cdiv(keys, k.block_type.shape[0])
    runs = gl.cdiv(query_tiles, _GROUPS)
    tiles = gl.program_id(0) // runs, gl.program_id(0) % runs * _GROUPS, query_tiles, key_tiles

    q_ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    mbarrier.init(q_ready, count=1)
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), count=1)
        mbarrier.init(free.index(stage), count=_GROUPS)
    hopper.fence_async_shared()
    shared = (_room_for(q, _GROUPS), _room_for(k, STAGES), _room_for(v, STAGES), q_ready, ready, free)
    buffers, sizes = (q_scales, kv_scales, v_means, out), (queries, keys, heads)
    gl.warp_specialize(
        [
            (_attend, (buffers, shared, tiles, sizes, 0, HEAD_DIM)),
            (_attend, (buffers, shared, tiles, sizes, 1, HEAD_DIM)),
            (_load, ((q, k, v), shared, tiles)),
        ],
        [4, 1],
        [240, 24],
    )


def attention(operands: Operands, v_means: Tensor, out: Tensor, keys: int, heads: int) -> None:
    """The operands are in FP8, with 64 queries to a tile."""
    sequences = len(out) * heads
    descriptors = [
        TensorDescriptor.from_tensor(each.flatten(0, 1), list(each.shape[1:]), _layout_for(each.shape[1:]))
        for each in operands[:3]
    ]
    quantized_gluon_attention_kernel(
        out.device,
        sequences * ceil_div(len(operands.q) // sequences, _GROUPS.value),
        (*descriptors, operands.q_scales, operands.kv_scales, v_means, out),
        (out.shape[1], keys, heads),
        (out.shape[2] // heads, _STAGES),
    )


@cache
def _layout_for(tile: tuple[int, ...]) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(tile), gl.float8e4nv)
