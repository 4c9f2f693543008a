"""Attention in 8 bits.

K and V first lose their means over the keys. That changes no result, since a softmax ignores what all keys
share and its weights sum to one, and it leaves the 8 bits to what tells the keys apart. Each query has a
scale, and so has each tile of keys. In FP8, V and the softmax's weights are rounded too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.adaptive_norm import Norm, Rope, head_norm
from surestep.ops.backend import HALVES, has_gluon, has_kernels, has_tma, is_hopper, kernels, why_no_kernels
from surestep.ops.op import failures, op
from surestep.ops.tokens import even_rows, suits_kernels
from surestep.ops.values import FORMATS, FP8, INT8, Format
from surestep.utils.context import set_to

_KERNEL = "the kernel for attention in 8 bits"
_FUSED_KERNEL = "the kernel for the norm and RoPE of attention in 8 bits"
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


class Span(NamedTuple):
    """A stream's tokens among all, and what `head_norm` is to do to their q and k."""

    rows: int
    q_norm: Norm | None
    k_norm: Norm | None
    rope: Rope | None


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
    return quantized_attention(q, k, v, heads) if _takes_8_bits(q, k, v, heads) else None


def norm_and_attend_if_asked(joint: Tensor, spans: Sequence[Span], heads: int) -> Tensor | None:
    """As `attend_if_asked`, for q, k and v side by side before their norms. None if those do not fuse."""
    if not is_attending_in_8_bits() or (_FUSED_KERNEL, joint.device) in failures:
        return None
    if not _can_fuse(joint, spans, heads):
        return None
    q, k, v = joint.chunk(3, 2)
    return normed_attention(joint, spans, heads) if _takes_8_bits(q, k, v, heads) else None


def _takes_8_bits(q: Tensor, k: Tensor, v: Tensor, heads: int) -> bool:
    """If so, it notes the format for the report."""
    used = _used.get()
    if used is None or not is_long(q.shape[1], k.shape[1], q.shape[2] // heads):
        return False
    if not q.is_cpu and not (has_attention_kernel(q.device, q.dtype) and has_kernels(q, k, v)):
        return False
    if k.shape[1] < fewest_keys(q.device):
        return False
    used.add(format_for(q.device))
    return True


def quantized_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return _attention(q, k, v, heads, format_for(q.device).dtype, has_tma(q.device))


def normed_attention(joint: Tensor, spans: Sequence[Span], heads: int) -> Tensor:
    """`head_norm` of q and k, and then `quantized_attention`. It leaves `joint` as it is."""
    if not _can_fuse(joint, spans, heads):
        raise ValueError(
            "normed_attention needs one or two streams that fill joint, with norms of one kind and RoPE "
            f"tables of [rows, head_dim], got {[span.rows for span in spans]} rows for {list(joint.shape)}"
        )
    norms = tuple(norm for span in spans for norm in (span.q_norm, span.k_norm))
    split, later_rope = (spans[0].rows, spans[1].rope) if len(spans) == 2 else (None, None)
    how = heads, format_for(joint.device).dtype, has_tma(joint.device)
    return _normed_attention(joint, norms, spans[0].rope, later_rope, split, *how)


def _can_fuse(joint: Tensor, spans: Sequence[Span], heads: int) -> bool:
    """The kernels check no shapes. What is wrong with one that fails here, `head_norm` will say."""
    (_, rows, width), lengths = joint.shape, [span.rows for span in spans]
    head_dim, rest = divmod(width, 3 * heads)
    if rest or head_dim % 2 or len(spans) not in (1, 2) or min(lengths) < 1 or sum(lengths) != rows:
        return False
    if any(table.shape != (span.rows, head_dim) for span in spans for table in span.rope or ()):
        return False
    kinds = {
        norm and (*(None if term is None else term.shape for term in norm[:2]), norm.eps)
        for span in spans
        for norm in (span.q_norm, span.k_norm)
    }
    kind, head = kinds.pop(), (head_dim,)
    return not kinds and kind is not None and kind[:2] in ((head, None), (head, head), ((width // 3,), None))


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

    stored, v_means, (_, tile_keys) = FORMATS[dtype], _means(v)[:, None], _tile(by_tma)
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
    means, tile = (_means(k), _means(v)), _tile(by_tma)
    operands = kernels().attention_operands.quantize(*map(even_rows, (q, k, v)), means, heads, dtype, tile)
    return _launch(operands, means[1], q, k.shape[1], heads, by_tma)


def _normed_sizes(joint: Tensor, norms: Any, rope: Any, later: Any, split: int | None, *_: object) -> Any:
    """The streams meet within a tile. One of a single token stays so."""
    lengths = (joint.shape[1], 0) if split is None else (split, joint.shape[1] - split)
    first, second = (small if rows > 1 else rows for rows, small in zip(lengths, (133, 17), strict=True))
    return {"joint": (2, first + second), "rope": (first,), "later_rope": (second,), "split": first}


@op(sizes_of=_normed_sizes)
def _normed_attention(
    joint: Tensor,
    norms: tuple[Norm, ...],
    rope: Rope | None,
    later_rope: Rope | None,
    split: int | None,
    heads: int,
    dtype: torch.dtype,
    by_tma: bool,
) -> Tensor:
    """`norms` are q's and k's, and then those of the stream that starts at `split`."""
    q, k, v = joint.chunk(3, 2)
    q, k = (each.clone(memory_format=torch.contiguous_format) for each in (q, k))
    places = (
        (q[:, :split], rope),
        (k[:, :split], rope),
        (q[:, split:], later_rope),
        (k[:, split:], later_rope),
    )
    for norm, (tokens, tables) in zip(norms, places, strict=False):
        head_norm(tokens, q.shape[2] // heads, norm, tables)
    return _attention(q, k, v, heads, dtype, by_tma)


def _suits_fused_kernels(joint: Tensor, norms: Any, rope: Any, later_rope: Any, *_: object) -> bool:
    terms = *(term for norm in norms for term in norm[:2]), *(rope or ()), *(later_rope or ())
    return joint.dtype in HALVES and suits_kernels(joint.chunk(3, 2)[0], None, *terms)


@_normed_attention.implementation(_FUSED_KERNEL, _suits_fused_kernels)
def _triton_normed_attention(*args: Any) -> Tensor:
    joint, norms, rope, later_rope, split, heads, dtype, by_tma = args
    (q, _, v), rows = joint.chunk(3, 2), joint.shape[1]
    v_means, streams = _means(v), ([rope], rows) if split is None else ([rope, later_rope], split)
    operands = kernels().normed_operands.norm_and_quantize(
        joint.contiguous(), norms, *streams, v_means, _sampling_step(rows), heads, dtype, _tile(by_tma)
    )
    return _launch(operands, v_means, q, rows, heads, by_tma)


def _tile(by_tma: bool) -> tuple[int, int]:
    return _TMA_TILE if by_tma else _TILE


def _launch(operands: Any, v_means: Tensor, q: Tensor, keys: int, heads: int, by_tma: bool) -> Tensor:
    """Of `q` it takes only the shape and dtype."""
    out = q.new_empty(q.shape)
    # It is slower on narrow heads, whose softmax takes longer than their matmuls.
    is_wide_fp8 = (operands.q.dtype, operands.q.shape[2]) == (FP8.dtype, MAX_HEAD_DIM)
    if by_tma and is_wide_fp8 and has_gluon(q.device):
        import_module("surestep.kernels.gluon_attention").attention(operands, v_means, out, keys, heads)
    else:
        kernels().quantized_attention.attention(operands, v_means, out, keys, heads, by_tma)
    return out


def _sampling_step(keys: int) -> int:
    """An odd step does not keep to one column of an image."""
    return keys // _SAMPLED_KEYS | 1


def _means(tokens: Tensor) -> Tensor:
    return tokens[:, :: _sampling_step(tokens.shape[1])].mean(1, dtype=torch.float32).contiguous()


def _rounded(x: Tensor, tile_rows: int, stored: Format) -> Tensor:
    """[samples, heads, rows, channels], with one scale for each tile of rows."""
    tiles = F.pad(x, (0, 0, 0, -x.shape[2] % tile_rows)).unflatten(2, (-1, tile_rows))
    scales = tiles.abs().amax((3, 4), keepdim=True).clamp(min=1e-30) / stored.largest
    levels = (tiles / scales).to(stored.dtype).float() if stored is FP8 else (tiles / scales).round()
    return (levels * scales).flatten(2, 3)[:, :, : x.shape[2]]
