"""LayerNorm, with the additions to the residual stream that surround it in the same pass."""

import torch
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, given, next_power_of_two
from surestep.kernels.quantize import quantize_rows, rotation_for


@Kernel
def layer_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    bias: tl.tensor,
    next_bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    rows: tl.int32,
    rows_per_bias: tl.int32,
    has_update: tl.int32,
    has_bias: tl.int32,
    has_next_bias: tl.int32,
    channels: int,
    eps: float,
    ADDS: tl.constexpr,
    QUANTIZES: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    exists = channel < channels
    live = (row < rows) & exists
    offset = row.to(tl.int64) * channels + channel
    value = tl.load(x + offset, live, 0.0).to(tl.float32)
    scale, shift = tl.load(gamma + channel, exists), tl.load(beta + channel, exists)
    if ADDS:
        value += tl.load(update + offset, live & (has_update > 0), 0.0)
        bias += (row // rows_per_bias).to(tl.int64) * channels
        value += tl.load(bias + channel, live & (has_bias > 0), 0.0)
        later = tl.load(next_bias + channel, exists & (has_next_bias > 0), 0.0)
        tl.store(total + offset, value + later, live)
    deviation = tl.where(exists, value - tl.sum(value, 1, keep_dims=True) / channels, 0.0)
    value = deviation * tl.rsqrt(tl.sum(deviation * deviation, 1, keep_dims=True) / channels + eps)
    value = value * scale + shift
    if QUANTIZES:
        value, out_scale = quantize_rows(value, exists, GROUP)
        tl.store(out_scales + row, out_scale, row < rows)
    tl.store(out + offset, value, live)


def layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    update: Tensor | None,
    bias: Tensor | None,
    next_bias: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None = None,
) -> Tensor:
    """See `ops.layer_norm`. Returns its first result. With `out_scales`, `out` is quantized."""
    channels = x.shape[-1]
    rows, block = x.numel() // channels, next_power_of_two(channels)
    flags = given(update, bias, next_bias)
    adds = 1 in flags
    total = torch.empty_like(x) if adds else x
    warps = 2 if block <= 1024 else 4
    block_rows = max(1, warps * 1024 // block)
    layer_norm_kernel(
        x.device,
        ceil_div(rows, block_rows),
        (
            x,
            x if update is None else update,
            x if bias is None else bias,
            x if next_bias is None else next_bias,
            gamma,
            beta,
            total,
            out,
            out if out_scales is None else out_scales,
        ),
        (rows, 1 if bias is None else x.numel() // bias.numel(), *flags),
        (channels, eps, adds, out_scales is not None, rotation_for(out), block, block_rows),
        warps,
    )
    return total
