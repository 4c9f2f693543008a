"""A transformer's gated residual, RMSNorm and modulation, in one pass over each token."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, given, next_power_of_two, row_strides
from surestep.kernels.quantize import quantize_rows, rotation_for


@Kernel
def rms_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    update_gamma: tl.tensor,
    gamma: tl.tensor,
    total: tl.tensor,
    out_scales: tl.tensor,
    gate_offset: tl.tensor,
    scale_offset: tl.tensor,
    shift_offset: tl.tensor,
    x_stride: tl.int32,
    x_row_stride: tl.int32,
    update_stride: tl.int32,
    update_row_stride: tl.int32,
    gate_stride: tl.int32,
    gate_row_stride: tl.int32,
    scale_stride: tl.int32,
    scale_row_stride: tl.int32,
    shift_stride: tl.int32,
    shift_row_stride: tl.int32,
    rows: tl.int32,
    has_gate: tl.int32,
    has_scale: tl.int32,
    has_shift: tl.int32,
    has_gamma: tl.int32,
    has_gate_offset: tl.int32,
    has_scale_offset: tl.int32,
    has_shift_offset: tl.int32,
    channels: int,
    update_eps: float,
    eps: float,
    ADDS: tl.constexpr,
    NORMS_UPDATE: tl.constexpr,
    NORMS: tl.constexpr,
    QUANTIZES: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    place = tl.program_id(0).to(tl.int64)
    sample, row = place // rows, place % rows
    channel = tl.arange(0, BLOCK)
    exists = channel < channels
    value = tl.load(x + (sample * x_stride + row * x_row_stride) * channels + channel, exists, 0.0).to(
        tl.float32
    )
    if ADDS:
        update += (sample * update_stride + row * update_row_stride) * channels
        term = tl.load(update + channel, exists, 0.0).to(tl.float32)
        if NORMS_UPDATE:
            term *= tl.rsqrt(tl.sum(term * term) / channels + update_eps)
            term *= tl.load(update_gamma + channel, exists, 0.0)
        gate += (sample * gate_stride + row * gate_row_stride) * channels
        value += term * tl.load(gate + channel, exists & (has_gate > 0), 1.0)
        if HAS_OFFSETS:
            value += term * tl.load(gate_offset + channel, exists & (has_gate_offset > 0), 0.0)
        tl.store(total + place * channels + channel, value, exists)
    if NORMS:
        value *= tl.rsqrt(tl.sum(value * value) / channels + eps)
        value *= tl.load(gamma + channel, exists & (has_gamma > 0), 1.0)
        scale += (sample * scale_stride + row * scale_row_stride) * channels
        shift += (sample * shift_stride + row * shift_row_stride) * channels
        gain = tl.load(scale + channel, exists & (has_scale > 0), 0.0)
        if HAS_OFFSETS:
            gain = gain.to(tl.float32) + tl.load(scale_offset + channel, exists & (has_scale_offset > 0), 0.0)
        value += value * gain
        value += tl.load(shift + channel, exists & (has_shift > 0), 0.0)
        if HAS_OFFSETS:
            value += tl.load(shift_offset + channel, exists & (has_shift_offset > 0), 0.0)
        if QUANTIZES:
            value, out_scale = quantize_rows(value, exists, GROUP)
            tl.store(out_scales + place, out_scale)
        tl.store(out + place * channels + channel, value, exists)


def rms_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    update_gamma: Tensor | None,
    gamma: Tensor | None,
    offsets: tuple[Tensor | None, ...],
    update_eps: float,
    eps: float,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
) -> Tensor:
    """See `ops.adaptive_rms_norm`. `out` is contiguous, and with `out_scales` it is quantized."""
    samples, rows, channels = x.shape
    total = x if update is None else x.new_empty(x.shape)
    tokens = [x if tensor is None else tensor for tensor in (x, update, gate, scale, shift)]
    block = next_power_of_two(channels)
    switches = (each is not None for each in (update, update_gamma, out, out_scales))
    rms_norm_kernel(
        x.device,
        samples * rows,
        (
            *tokens,
            *(x if other is None else other for other in (out, update_gamma, gamma, total, out_scales)),
            *(x if offset is None else offset for offset in offsets),
        ),
        (
            *(stride for tensor in tokens for stride in row_strides(tensor)),
            rows,
            *given(gate, scale, shift, gamma, *offsets),
        ),
        (channels, update_eps, eps, *switches, rotation_for(out), any(given(*offsets)), block),
        warps=4 if block <= 4096 else 8,
    )
    return total
