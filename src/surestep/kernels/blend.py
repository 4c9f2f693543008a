"""A blend of two tensors with one share for each sample, which PyTorch does without vector loads."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div

_BLOCK = 2048


@Kernel
def blend_kernel(
    x: tl.tensor,
    other: tl.tensor,
    share: tl.tensor,
    rows: tl.int32,
    channels: int,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    length = tl.cast(rows, tl.int64) * channels
    blocks = tl.cdiv(length, BLOCK)
    sample, place = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    offset, live = sample * length + place, place < length
    value = tl.load(x + offset, live).to(tl.float32)
    gap = tl.load(other + offset, live).to(tl.float32) - value
    tl.store(other + offset, value + gap * tl.load(share + sample), live)


def blend(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    """See `ops.blend`. All are dense."""
    samples, rows, channels = x.shape
    programs = samples * ceil_div(rows * channels, _BLOCK)
    blend_kernel(x.device, programs, (x, other, share), (rows,), (channels, _BLOCK))
    return other
