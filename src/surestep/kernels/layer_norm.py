"""LayerNorm, with the additions to the residual stream that come before it in the same pass."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div, next_power_of_two


@Kernel
def layer_norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    rows_per_bias: tl.int32,
    eps: float,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    exists = channel < CHANNELS
    live = (row < rows) & exists
    offset = row.to(tl.int64) * CHANNELS + channel
    value = tl.load(x + offset, live, 0.0).to(tl.float32)
    if update is not None:
        value += tl.load(update + offset, live, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + (row // rows_per_bias).to(tl.int64) * CHANNELS + channel, live, 0.0)
    if total is not None:
        tl.store(total + offset, value, live)
    deviation = tl.where(exists, value - tl.sum(value, 1, keep_dims=True) / CHANNELS, 0.0)
    value = deviation * tl.rsqrt(tl.sum(deviation * deviation, 1, keep_dims=True) / CHANNELS + eps)
    tl.store(out + offset, value * tl.load(gamma + channel, exists) + tl.load(beta + channel, exists), live)


def layer_norm(
    x: Tensor, update: Tensor | None, bias: Tensor | None, gamma: Tensor, beta: Tensor, eps: float,
    tile: int = 2048, warps: int = 4,
) -> tuple[Tensor, Tensor]:
    """Return `x + update + bias` and its norm. Each row of `bias` serves an equal run of `x`'s rows."""
    channels = x.shape[-1]
    rows, block = x.numel() // channels, next_power_of_two(channels)
    total = None if update is None and bias is None else x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    block_rows = max(1, tile // block)
    layer_norm_kernel(
        x.device,
        ceil_div(rows, block_rows),
        (x, update, bias, gamma, beta, total, out),
        (rows, 1 if bias is None else x.numel() // bias.numel()),
        (eps, channels, block, block_rows),
        warps,
    )
    return (x if total is None else total), out
