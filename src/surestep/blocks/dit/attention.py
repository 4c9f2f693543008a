"""Attention over one stream of tokens or several, whose q, k and v go straight into one buffer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models import attention_dispatch
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers, lora
from surestep.blocks.call import Call
from surestep.blocks.dit.backends import active_backend, takes_uneven_shards, whole_mask
from surestep.blocks.projections import joint_layers
from surestep.ops.quantized_attention import Span, norm_and_attend_if_asked
from surestep.utils.reasons import Reason, has_processor
from surestep.weights.packing import packed

_NORM_NAMES = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
_LENGTHS = "lengths of the samples"


class Stream(NamedTuple):
    x: Tensor
    # Tables of [positions, a head's width], or of [samples, positions, a head's width].
    rope: ops.Rope | None = None
    # Whether it takes the layer's second set of projections and norms.
    is_added: bool = False


def understands(call: Call, attn: Any, cls: type, processors: tuple[type, ...], extras: Any = None) -> bool:
    """Whether we may do this layer's work. If not, the report says why."""
    if attn in call.capturable or not call.owns(attn, cls):
        return False
    inner = attn._modules
    norms = [norm for name in _NORM_NAMES if (norm := inner.get(name)) is not None]
    if type(attn.processor) not in processors:
        reason = has_processor(attn.processor)
    elif extras:
        reason = Reason(f"was given {', '.join(extras)}")
    elif not all(map(is_usual_norm, norms)):
        reason = Reason("has an unusual norm")
    else:
        return all(call.owns(norm, type(norm)) for norm in norms) and _ends_plainly(call, attn)
    call.fallbacks[attn] = reason
    return False


def input_format(call: Call, attn: Any, *others: Any, with_added: bool = False) -> ops.Format | None:
    """The quantized format in which a layer that we understand, and `others` too, take their streams."""
    if not call.matmul_formats:
        return None
    added = joint_layers(attn, True, _is_fused(attn)) if with_added else ()
    return call.input_format(*joint_layers(attn, False, _is_fused(attn)), *added, *others)


def attend(call: Call, attn: Any, *streams: Stream, mask: Tensor | None = None) -> Tensor:
    """All streams' tokens, one after the other, before the layer's last projection. `mask` is as in `mix`."""
    return attend_projected(call, attn, project_streams(call, attn, *streams), *streams, mask=mask)


def project_streams(call: Call, attn: Any, *streams: Stream) -> Tensor:
    """q, k and v side by side, before their norms."""
    return project(call, [(joint_layers(attn, each.is_added, _is_fused(attn)), each.x) for each in streams])


def attend_projected(
    call: Call, attn: Any, joint: Tensor, *streams: Stream, mask: Tensor | None = None
) -> Tensor:
    """The rest of `attend`, which may overwrite `joint`."""
    width, start, spans = attn.inner_dim // attn.heads, 0, [_span(call, attn, each) for each in streams]
    if mask is None and _dispatch_of(attn, is_shared=True) is None:
        mixed = norm_and_attend_if_asked(joint, spans, joint.shape[2] // (3 * width))
        if mixed is not None:
            return mixed
    for rows, q_norm, k_norm, rope in spans:
        q, k, _ = joint[:, start : start + rows].chunk(3, 2)
        _normalise_heads(q, width, q_norm, rope)
        _normalise_heads(k, width, k_norm, rope)
        start += rows
    return mix(call, attn, *joint.chunk(3, 2), mask=mask, is_shared=True)


def project(call: Call, streams: Sequence[tuple[Sequence[Any], Tensor]]) -> Tensor:
    """Each stream through each of its layers, in a new tensor: layers side by side, streams end to end."""
    found: Any = [[lora.projection(call, layer) for layer in group] for group, _ in streams]
    if not all(all(group) for group in found):
        rows = [torch.cat([layers.linear(call, layer, x) for layer in group], 2) for group, x in streams]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)
    lengths, first = [x.shape[1] for _, x in streams], streams[0][1]
    joint = first.new_empty((len(first), sum(lengths), sum(len(each.weight) for each in found[0])))
    for group, (_, x), place in zip(found, streams, joint.split_with_sizes(lengths, 1), strict=True):
        if place.is_contiguous():
            _project_rows(group, x.flatten(0, 1), place.flatten(0, 1))
        else:
            for sample, out in enumerate(place):
                _project_rows(group, x[sample], out)
    return joint


def mix(
    call: Call,
    attn: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    is_shared: bool = False,
) -> Tensor:
    """By the back end that the user chose. `is_shared` tokens are sharded across processes, if any are.

    `mask` is boolean or additive, and broadcasts to [samples, heads, queries, keys].
    """
    width = attn.inner_dim // attn.heads
    if (dispatch := _dispatch_of(attn, is_shared)) is not None:
        call.why_no_graph = "its attention has another back end, or is shared among processes"
        if is_shared and mask is not None and mask.shape[-1] == k.shape[1] and takes_uneven_shards(attn):
            mask = whole_mask(attn, mask)
        heads = (tokens.unflatten(2, (-1, width)) for tokens in (q, k, v))
        return (
            attention_dispatch.dispatch_attention_fn(*heads, attn_mask=mask, **dispatch)
            .flatten(2)
            .to(q.dtype)
        )
    count = q.shape[2] // width
    if mask is None:
        return ops.attention(q, k, v, count)
    if (lengths := call.recall(_LENGTHS, mask)) is None:
        return ops.masked_attention(q, k, v, count, mask)
    samples = zip(q.split(1), k.split(1), v.split(1), lengths, strict=True)
    return torch.cat([ops.attention(q, k[:, :length], v[:, :length], count) for q, k, v, length in samples])


def key_mask(call: Call, lengths: Sequence[int], device: torch.device) -> Tensor | None:
    """For samples that are padded to the longest. `mix` leaves their padding out, and so needs no mask."""
    if len(set(lengths)) == 1:
        return None
    positions = torch.arange(max(lengths), device=device)
    mask = torch.stack([positions < length for length in lengths])[:, None, None]
    call.remember(_LENGTHS, mask, lengths)
    return mask


def settings_of(call: Call, norm: Any) -> ops.Norm | None:
    return None if norm is None else ops.Norm(*call.weight_and_bias(norm), norm.eps)


def _span(call: Call, attn: Any, stream: Stream) -> Span:
    q_norm, k_norm = (
        settings_of(call, getattr(attn, name)) for name in _NORM_NAMES[2 * stream.is_added :][:2]
    )
    return Span(stream.x.shape[1], q_norm, k_norm, stream.rope)


def _dispatch_of(attn: Any, is_shared: bool) -> dict[str, Any] | None:
    """The settings for diffusers' attention, or None if ours may run."""
    processor = attn.processor
    if not hasattr(processor, "_attention_backend"):
        return None
    backend, parallel = processor._attention_backend, processor._parallel_config if is_shared else None
    if parallel is None and (backend or active_backend()) == "native":
        return None
    return {"backend": backend, "parallel_config": parallel}


def _ends_plainly(call: Call, attn: Any) -> bool:
    """Whether nothing but a dropout follows the last projection. Some layers have none, or no list."""
    last = attn._modules.get("to_out")
    dropout = last._modules.get("1") if isinstance(last, nn.ModuleList | nn.Sequential) else None
    if dropout is None or call.owns(dropout, nn.Dropout) or call.owns(dropout, nn.Identity):
        return True
    if dropout not in call.opaque:
        call.fallbacks[attn] = Reason(f"has a {type(dropout).__name__} after its last projection")
    return False


def _normalise_heads(x: Tensor, width: int, norm: ops.Norm | None, rope: ops.Rope | None) -> None:
    if rope is None or rope[0].dim() == 2:
        ops.head_norm(x, width, norm, rope)
    else:
        for sample, *tables in zip(
            x.split(1), *(table.expand(len(x), -1, -1) for table in rope), strict=True
        ):
            ops.head_norm(sample, width, norm, (tables[0], tables[1]))


def _is_fused(attn: Any) -> bool:
    if hasattr(attn.processor, "_attention_backend"):
        return bool(attn.fused_projections)
    return type(attn.processor).__name__.startswith("Fused")  # Older processors come in pairs.


def is_usual_norm(norm: Any) -> bool:
    if type(norm) not in (nn.RMSNorm, RMSNorm, nn.LayerNorm) or norm.weight is None or norm.eps is None:
        return False
    return norm.weight.dim() == 1 and (getattr(norm, "bias", None) is not None) == (
        type(norm) is nn.LayerNorm
    )


def _project_rows(group: Any, rows: Tensor, out: Tensor) -> None:
    places = out.split_with_sizes([len(each.weight) for each in group], 1)
    biases = [each.bias for each in group if each.bias is not None]
    joint = packed([each.weight for each in group]) if len(biases) in (0, len(group)) else None
    if joint is not None:
        ops.linear_into(out, rows, joint, torch.cat(biases) if biases else None)
    for each, place in zip(group, places, strict=True):
        if joint is None:
            ops.linear_into(place, rows, each.weight, each.bias)
        each.add_terms(place, rows)
