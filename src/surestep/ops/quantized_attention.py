"""Attention in 8 bits.

K and V first lose their means over the keys. That changes no result, since a softmax ignores what all keys
share and its weights sum to one, and it leaves the 8 bits to what tells the keys apart. Each query has a
scale, and so has each tile of keys. In FP8, V and the softmax's weights are rounded too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import HALVES, has_kernels, has_tma, is_hopper, kernels, why_no_kernels
from surestep.ops.op import failures, op
from surestep.ops.tokens import even_rows
from surestep.ops.values import FORMATS, FP8, INT8, Format
from surestep.utils.context import set_to

_KERNEL = "the kernel for attention in 8 bits"
MAX_HEAD_DIM = 128
# Queries and keys. Two such programs share one of Hopper's SMs, so that a softmax runs beside a matmul.
# Elsewhere Triton keeps a row of scores within one warp only if a tile has no more keys than queries.
_TMA_TILE, _TILE = (64, 128), (128, 64)
# Any mean keeps the result, so a sample of the keys will do.
_SAMPLED_KEYS = 256
# The softmax's weights are scaled up to this, to use FP8's range.
_PEAK_WEIGHT = 256
_MAX_SCORES = 2**24

_used: ContextVar[set[Format] | None] = ContextVar("surestep_attention_formats", default=None)


@contextmanager
def attending_in_8_bits(is_on: bool) -> Iterator[set[Format]]:
    """For a whole call of a model. Yields the formats in which attention has run."""
    used: set[Format] = set()
    with set_to(_used, used if is_on else None):
        yield used


def is_attending_in_8_bits() -> bool:
    return _used.get() is not None


def is_long(queries: int, keys: int, head_dim: int) -> bool:
    """Attention to a prompt, which has far fewer keys than queries, would gain nothing."""
    return 2 * keys > queries > 0 and head_dim <= MAX_HEAD_DIM


def attend_if_asked(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor | None:
    """None unless it was asked for, and suits this layer and device."""
    used = _used.get()
    if used is None or not is_long(q.shape[1], k.shape[1], q.shape[2] // heads):
        return None
    if not q.is_cpu and not (has_attention_kernel(q.device, q.dtype) and has_kernels(q, k, v)):
        return None
    if k.shape[1] < fewest_keys(q.device):
        return None
    used.add(format_for(q.device))
    return quantized_attention(q, k, v, heads)


def quantized_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return _attention(q, k, v, heads, format_for(q.device).dtype, has_tma(q.device))


def fewest_keys(device: torch.device) -> int:
    """With fewer, quantizing costs more than it saves. A CPU rounds at any size, to show what that does."""
    return 0 if device.type == "cpu" else 8192 if is_hopper(device) else 2048


def has_attention_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_usable = device.type == "cuda" and (_KERNEL, device) not in failures
    return dtype in HALVES and is_usable and not why_no_kernels(device)


@cache
def format_for(device: torch.device) -> Format:
    return INT8 if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9) else FP8


@op(q=(2, 70), k=(2, 150), v=(2, 150))
def _attention(q: Tensor, k: Tensor, v: Tensor, heads: int, dtype: torch.dtype, by_tma: bool) -> Tensor:
    def by_head(tokens: Tensor) -> Tensor:
        return tokens.float().unflatten(2, (heads, -1)).transpose(1, 2)

    stored, v_means, (_, tile_keys) = FORMATS[dtype], _means(v)[:, None], _TMA_TILE if by_tma else _TILE
    keys, values = _rounded(by_head(k - _means(k)[:, None]), tile_keys, stored), by_head(v - v_means)
    values = _rounded(values, tile_keys, stored) if stored is FP8 else values
    pieces = []
    for queries in by_head(q).split(max(1, _MAX_SCORES // keys[..., 0].numel()), 2):
        scores = _rounded(queries, 1, stored) @ keys.mT * queries.shape[3] ** -0.5
        weights = (scores - scores.amax(3, keepdim=True)).exp() * _PEAK_WEIGHT
        rounded = weights.to(dtype).float() if stored is FP8 else weights
        pieces.append(rounded @ values / weights.sum(3, keepdim=True))
    return (torch.cat(pieces, 2).transpose(1, 2).flatten(2) + v_means).to(q.dtype)


@_attention.implementation(_KERNEL, lambda q, k, v, *_: q.dtype in HALVES and has_kernels(q, k, v))
def _triton_attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, dtype: torch.dtype, by_tma: bool
) -> Tensor:
    means, out, tile = (_means(k), _means(v)), q.new_empty(q.shape), _TMA_TILE if by_tma else _TILE
    operands = kernels().attention_operands.quantize(*map(even_rows, (q, k, v)), means, heads, dtype, tile)
    kernels().quantized_attention.attention(operands, means[1], out, k.shape[1], heads, by_tma)
    return out


def _means(tokens: Tensor) -> Tensor:
    """An odd step does not keep to one column of an image."""
    return tokens[:, :: tokens.shape[1] // _SAMPLED_KEYS | 1].mean(1, dtype=torch.float32).contiguous()


def _rounded(x: Tensor, tile_rows: int, stored: Format) -> Tensor:
    """[samples, heads, rows, channels], with one scale for each tile of rows."""
    tiles = F.pad(x, (0, 0, 0, -x.shape[2] % tile_rows)).unflatten(2, (-1, tile_rows))
    scales = tiles.abs().amax((3, 4), keepdim=True).clamp(min=1e-30) / stored.largest
    levels = (tiles / scales).to(stored.dtype).float() if stored is FP8 else (tiles / scales).round()
    return (levels * scales).flatten(2, 3)[:, :, : x.shape[2]]
