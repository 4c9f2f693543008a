"""Unmasked attention over tokens whose heads lie side by side in the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import HALVES, is_hopper, kernels_for, require

_WIDEST_FUSED_HEAD = 256
LARGEST_LIBRARY_BATCH = 65_535  # PyTorch's attention kernels put the batch on a short grid axis.
_MOST_SCORES = 2**26


def attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, *, few_keys: bool = False, lanes: int | None = None
) -> Tensor:
    """Attend within each sample. `few_keys` marks a layer that reads a prompt.

    With `lanes`, positions are [frames, lanes], and each lane attends along its own frames.
    """
    samples, rows, channels = q.shape
    width = channels // heads
    require(
        k.shape == v.shape and (k.shape[0], k.shape[2]) == (samples, heads * width), "keys do not fit queries"
    )
    require(rows % (lanes or 1) == 0 and k.shape[1] % (lanes or 1) == 0, "the lanes are uneven")
    if q.dtype in HALVES and k.numel() and (kernels := kernels_for(q, k, v)):
        if (few_keys or lanes) and width <= _WIDEST_FUSED_HEAD:
            if k.stride() != v.stride():
                k, v = k.contiguous(), v.contiguous()
            return kernels.attention.attention(_even_rows(q), _even_rows(k), _even_rows(v), heads, lanes)
        if heads == 1 and not lanes and width > _WIDEST_FUSED_HEAD:
            return _wide_attention(kernels, q, k, v)
    if lanes is None:
        return _library_attention(q, k, v, heads)
    q, k, v = (t.unflatten(1, (-1, lanes)).transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    return _library_attention(q, k, v, heads).unflatten(0, (samples, lanes)).transpose(1, 2).flatten(1, 2)


def _even_rows(tokens: Tensor) -> Tensor:
    samples, rows, channels = tokens.shape
    if tokens.stride(2) == 1 and tokens.stride(0) == rows * tokens.stride(1):
        return tokens
    # Not `contiguous`, which leaves any stride on an axis of length one.
    return tokens.new_empty((samples, rows, channels)).copy_(tokens)


def _library_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if q.shape[0] > LARGEST_LIBRARY_BATCH:
        slices = zip(*(t.split(LARGEST_LIBRARY_BATCH) for t in (q, k, v)), strict=True)
        return torch.cat([_library_attention(q, k, v, heads) for q, k, v in slices])
    q, k, v = _by_head(q, heads), _by_head(k, heads), _by_head(v, heads)
    if _suits_cudnn(q, k):
        out = torch._scaled_dot_product_cudnn_attention(q, k, v, None, False)[0]
    else:
        out = F.scaled_dot_product_attention(q, k, v)
    return out.transpose(1, 2).flatten(2)


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    (samples, rows, channels), (sample_step, row_step, step) = tokens.shape, tokens.stride()
    width = channels // heads
    return tokens.as_strided((samples, heads, rows, width), (sample_step, width * step, row_step, step))


def _suits_cudnn(q: Tensor, k: Tensor) -> bool:
    width = q.shape[3]
    return (
        q.dtype in HALVES
        and is_hopper(q.device)
        and width % 8 == 0
        and width <= _WIDEST_FUSED_HEAD
        and min(q.shape[2], k.shape[2]) > 1
        and torch.backends.cuda.cudnn_sdp_enabled()
    )


def _wide_attention(kernels: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Two plain products, a slice of the queries at a time: fused kernels are slow on one very wide head."""
    keys = k.shape[1]
    if padding := -keys % kernels.softmax.ALIGNMENT:
        k, v = F.pad(k, (0, 0, 0, padding)), F.pad(v, (0, 0, 0, padding))
    out = q.new_empty(q.shape)
    step = max(128, _MOST_SCORES // keys // 128 * 128)
    for sample in range(len(q)):
        for queries, mixed in zip(q[sample].split(step), out[sample].split(step), strict=True):
            scores = _product_in_fp32(queries, k[sample].T)
            shares = kernels.softmax.softmax(scores, keys, q.shape[2] ** -0.5, q.dtype)
            del scores
            torch.div(_product_in_fp32(shares, v[sample]), kernels.softmax.GAIN, out=mixed)
    return out


def _product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()
