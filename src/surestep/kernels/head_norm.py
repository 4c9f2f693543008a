"""The norm of queries or keys and their RoPE, in one pass and in place."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, next_power_of_two, row_strides


@Kernel
def head_norm_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    sample_stride: tl.int32,
    row_stride: tl.int32,
    rows: tl.int32,
    heads: int,
    eps: float,
    NORMS: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    CENTERS: tl.constexpr,
    HAS_ROPE: tl.constexpr,
    ROPE_BY_HEAD: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    sample, row = (tl.program_id(0) // rows).to(tl.int64), (tl.program_id(0) % rows).to(tl.int64)
    head = tl.arange(0, HEADS)[:, None]
    # Every thread loads its own weights: a single row of them would have to go through shared memory.
    column = tl.arange(0, BLOCK)[None, :].broadcast_to(HEADS, BLOCK)
    live = (head < heads) & (column < HEAD_DIM)
    x += (sample * sample_stride + row * row_stride) * heads * HEAD_DIM + head * HEAD_DIM + column
    value = tl.load(x, live, 0.0).to(tl.float32)
    if NORMS:
        if CENTERS:
            value = tl.where(live, value - tl.sum(value, 1, keep_dims=True) / HEAD_DIM, 0.0)
        squares = tl.sum(value * value, 1, keep_dims=True) / HEAD_DIM
        if ACROSS_HEADS:
            value *= tl.rsqrt(tl.sum(squares) / heads + eps)
            value *= tl.load(gamma + head * HEAD_DIM + column, live, 0.0)
        else:
            value *= tl.rsqrt(squares + eps)
            value *= tl.load(gamma + column, live, 0.0)
        if CENTERS:
            value += tl.load(beta + column, live, 0.0)
    if HAS_ROPE:
        real, imaginary = value.reshape(HEADS, BLOCK // 2, 2).split()
        rotated = tl.join(-imaginary, real).reshape(HEADS, BLOCK)
        if ROPE_BY_HEAD:
            row = (sample * rows + row) * heads + head
        value *= tl.load(cosines + row * HEAD_DIM + column, live, 0.0)
        value += rotated * tl.load(sines + row * HEAD_DIM + column, live, 0.0)
    tl.store(x, value, live)


@Kernel
def split_head_norm_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    sample_stride: tl.int32,
    row_stride: tl.int32,
    rows: tl.int32,
    heads: int,
    eps: float,
    NORMS: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    sample, row = (tl.program_id(0) // rows).to(tl.int64), (tl.program_id(0) % rows).to(tl.int64)
    head = tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :].broadcast_to(HEADS, BLOCK)
    live = (head < heads) & (column < HALF)
    x += ((sample * sample_stride + row * row_stride) * heads + head) * (2 * HALF) + column
    # Two tiles of one layout, so that the thread that writes a pair is the one that has read it.
    real = tl.load(x, live, 0.0).to(tl.float32)
    imaginary = tl.load(x + HALF, live, 0.0).to(tl.float32)
    angle = ((sample * rows + row) * heads + head) * HALF + column
    cosine, sine = tl.load(cosines + angle, live, 0.0), tl.load(sines + angle, live, 0.0)
    if NORMS:
        squares = tl.sum(real * real + imaginary * imaginary, 1, keep_dims=True) / (2 * HALF)
        if ACROSS_HEADS:
            gain = tl.rsqrt(tl.sum(squares) / heads + eps)
            gamma += head * (2 * HALF) + column
        else:
            gain = tl.rsqrt(squares + eps)
            gamma += column
        real = real * gain * tl.load(gamma, live, 0.0)
        imaginary = imaginary * gain * tl.load(gamma + HALF, live, 0.0)
    tl.debug_barrier()  # The compiler may load a small tile again, in another layout.
    tl.store(x, real * cosine - imaginary * sine, live)
    tl.store(x + HALF, imaginary * cosine + real * sine, live)


def head_norm(
    x: Tensor,
    head_dim: int,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    rope: tuple[Tensor, ...] | None,
) -> None:
    """See `ops.head_norm`. With `beta` the norm is a LayerNorm. Tables half a head wide are split RoPE's."""
    samples, rows, channels = x.shape
    heads = channels // head_dim
    tile = next_power_of_two(heads), max(2, next_power_of_two(head_dim))
    norm_flags = gamma is not None, gamma is not None and len(gamma) > head_dim, beta is not None
    warps = 4 if tile[0] * tile[1] <= 4096 else 8
    if rope is not None and rope[0].shape[-1] < head_dim:
        split_head_norm_kernel(
            x.device,
            samples * rows,
            (x, x if gamma is None else gamma, *rope),
            (*row_strides(x), rows),
            (heads, eps, *norm_flags[:2], head_dim // 2, tile[0], tile[1] // 2),
            warps=warps,
        )
        return
    rope_flags = rope is not None, rope is not None and rope[0].dim() == 4
    head_norm_kernel(
        x.device,
        samples * rows,
        (x, x if gamma is None else gamma, x if beta is None else beta, *(rope or (x, x))),
        (*row_strides(x), rows),
        (heads, eps, *norm_flags, *rope_flags, head_dim, *tile),
        warps=warps,
    )
