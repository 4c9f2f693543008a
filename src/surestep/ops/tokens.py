"""What the ops over a transformer's tokens share."""

from typing import Any

import torch
from torch import Tensor

from surestep.ops.backend import has_kernels, shape_error

_MAX_CHANNELS = 8192


def suits_kernels(x: Tensor, update: Tensor | None, *terms: Tensor | None) -> bool:
    """The terms may have dtypes of their own, as Wan's have fp32."""
    for term in terms:
        if term is not None and term.device != x.device:
            raise ValueError(f"a norm needs all its tensors on {x.device}, got one on {term.device}")
    return x.shape[2] <= _MAX_CHANNELS and has_kernels(x, update)


def check_terms(x: Tensor, update: Tensor | None, *terms: Tensor | None) -> None:
    samples, rows, channels = x.shape
    if update is not None and update.shape != x.shape:
        raise shape_error("a gated sum", "update", update, x.shape)
    shapes = (samples, 1, channels), (1, 1, channels), (samples, rows, channels), (1, rows, channels)
    for term in terms:
        if term is not None and term.shape not in shapes:
            raise shape_error("a modulation", "gate, scale and shift", term, *shapes)


def in_rows(tokens: Any) -> Any:
    """With every stride a whole number of rows, as the kernels count them."""
    if tokens is None:
        return None
    (samples, rows, channels), (sample_stride, row_stride, channel_stride) = tokens.shape, tokens.stride()
    is_even = (samples == 1 or sample_stride % channels == 0) and (rows == 1 or row_stride % channels == 0)
    return tokens if is_even and channel_stride == 1 else tokens.new_empty(tokens.shape).copy_(tokens)


def upcast(x: Any) -> Any:
    return None if x is None else x.to(torch.promote_types(x.dtype, torch.float32))


def even_rows(tokens: Tensor) -> Tensor:
    samples, rows, channels = tokens.shape
    if tokens.stride(2) == 1 and tokens.stride(0) == rows * tokens.stride(1):
        return tokens
    # Not `contiguous`, which leaves any stride on an axis of length one.
    return tokens.new_empty((samples, rows, channels)).copy_(tokens)
