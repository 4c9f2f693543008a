"""Softmax of long fp32 rows into half precision, for heads too wide for a fused attention kernel."""

import math

import torch
import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs

ALIGNMENT = 16
# Probabilities over thousands of keys would be subnormal in fp16, so they are stored scaled up.
GAIN = 2.0**14


@Kernel
def softmax_kernel(
    scores: tl.tensor,
    out: tl.tensor,
    keys: tl.int32,
    log2_scale: float,
    gain: float,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    columns = tl.cdiv(keys, ALIGNMENT) * ALIGNMENT
    scores += tl.program_id(0).to(tl.int64) * columns
    out += tl.program_id(0).to(tl.int64) * columns
    peak, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):
        key = start + tl.arange(0, BLOCK)
        score = tl.where(key < keys, tl.load(scores + key, key < columns), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score))
        total *= tl.exp2((peak - new_peak) * log2_scale)
        total += tl.sum(tl.exp2((score - new_peak) * log2_scale))
        peak = new_peak
    for start in range(0, columns, BLOCK):
        key = start + tl.arange(0, BLOCK)
        probability = tl.exp2((tl.load(scores + key, key < columns) - peak) * log2_scale) * (gain / total)
        tl.store(out + key, tl.where(key < keys, probability, 0.0), key < columns)


def softmax(scores: Tensor, keys: int, scale: float, dtype: torch.dtype) -> Tensor:
    """`GAIN × softmax(scale × scores)` over the first `keys` columns. The rest pad rows to `ALIGNMENT`."""
    out = torch.empty_like(scores, dtype=dtype)
    constants = (scale * math.log2(math.e), GAIN, ALIGNMENT, 8192)
    softmax_kernel(scores.device, scores.shape[0], (scores, out), (keys,), constants, warps=16)
    return out
