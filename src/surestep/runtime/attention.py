"""Run a denoiser's attention as its options ask, and say what has come of that."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from surestep.models import spec_for
from surestep.ops import Format
from surestep.ops.backend import HALVES, why_no_kernels
from surestep.ops.quantized_attention import (
    MAX_HEAD_DIM,
    attending_in_8_bits,
    fewest_keys,
    has_attention_kernel,
)
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats


@contextmanager
def applied(
    model: nn.Module, options: Options, stats: Stats, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Around one call. Only a call shows how long the attention is, so this is where to warn."""
    is_on = options.attention == "8bit" and spec_for(model).is_denoiser
    with attending_in_8_bits(is_on) as formats:
        yield
    if formats:
        stats.attention = formats.pop()
    elif is_on and stats.attention is None:
        stats.attention = f'attention="8bit" has no effect, since {_why_exact(device, dtype)}'
        warnings.warn(f"surestep: in {type(model).__name__}, {stats.attention}", stacklevel=1)


def notes(stats: Stats) -> Iterator[str]:
    """For the report."""
    if isinstance(stats.attention, Format):
        yield f"long attention runs in {stats.attention.name}"
    elif stats.attention:
        yield stats.attention


def _why_exact(device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cpu" or has_attention_kernel(device, dtype):
        too_few = f"fewer than {keys} tokens, " if (keys := fewest_keys(device)) else ""
        return (
            f"its attention has {too_few}a mask, heads wider than {MAX_HEAD_DIM}, or another processor or "
            "back end, or is shared among processes"
        )
    return why_no_kernels(device) or ("its kernel failed" if dtype in HALVES else "it needs fp16 or bf16")
