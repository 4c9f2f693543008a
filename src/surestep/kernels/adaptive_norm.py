"""A diffusion transformer's gated residual, LayerNorm and modulation, in one pass over each token.

Strides between samples and between rows are counted in whole rows, which keeps every load aligned.
"""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, given, next_power_of_two, row_strides
from surestep.kernels.quantize import quantize_rows, rotation_for


@Kernel
def adaptive_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    total: tl.tensor,
    out_scales: tl.tensor,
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
    out_stride: tl.int32,
    out_row_stride: tl.int32,
    rows: tl.int32,
    has_gate: tl.int32,
    has_scale: tl.int32,
    has_gamma: tl.int32,
    has_beta: tl.int32,
    channels: int,
    eps: float,
    ADDS: tl.constexpr,
    NORMS: tl.constexpr,
    QUANTIZES: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    sample, row = (tl.program_id(0) // rows).to(tl.int64), (tl.program_id(0) % rows).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    exists = channel < channels
    x += (sample * x_stride + row * x_row_stride) * channels
    value = tl.load(x + channel, exists, 0.0).to(tl.float32)
    if ADDS:
        update += (sample * update_stride + row * update_row_stride) * channels
        gate += (sample * gate_stride + row * gate_row_stride) * channels
        gate_value = tl.load(gate + channel, exists & (has_gate > 0), 1.0).to(tl.float32)
        value += tl.load(update + channel, exists, 0.0).to(tl.float32) * gate_value
        tl.store(total + (sample * rows + row) * channels + channel, value, exists)
    if NORMS:
        deviation = tl.where(exists, value - tl.sum(value) / channels, 0.0)
        value = deviation * tl.rsqrt(tl.sum(deviation * deviation) / channels + eps)
        if has_gamma:
            value *= tl.load(gamma + channel, exists)
            value += tl.load(beta + channel, exists & (has_beta > 0), 0.0)
        if has_scale:
            scale += (sample * scale_stride + row * scale_row_stride) * channels
            shift += (sample * shift_stride + row * shift_row_stride) * channels
            value += value * tl.load(scale + channel, exists) + tl.load(shift + channel, exists)
        place = sample * out_stride + row * out_row_stride
        if QUANTIZES:
            value, out_scale = quantize_rows(value, exists, GROUP)
            tl.store(out_scales + place, out_scale)
        tl.store(out + place * channels + channel, value, exists)


def adaptive_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
) -> Tensor:
    """Returns `x + update × gate`, and writes its modulated norm to `out` if that is given.

    With `out_scales`, which are laid out as its rows are, `out` is quantized.
    """
    samples, rows, channels = x.shape
    total = x if update is None else x.new_empty(x.shape)
    tokens = [x if tensor is None else tensor for tensor in (x, update, gate, scale, shift, out)]
    block = next_power_of_two(channels)
    adaptive_norm_kernel(
        x.device,
        samples * rows,
        (*tokens, *(x if other is None else other for other in (gamma, beta, total, out_scales))),
        (
            *(sample_stride for tensor in tokens for sample_stride in row_strides(tensor)),
            rows,
            *given(gate, scale, gamma, beta),
        ),
        (
            channels,
            eps,
            update is not None,
            out is not None,
            out_scales is not None,
            rotation_for(out),
            block,
        ),
        warps=4 if block <= 4096 else 8,
    )
    return total
