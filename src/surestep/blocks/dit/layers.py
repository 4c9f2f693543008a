"""The norms and feed-forwards that diffusion transformers have in common."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, NotUnderstoodError

_CHUNKS = 16


def plain_norm(call: Call, norm: Any) -> ops.Norm:
    call.require_plain(norm)
    if type(norm) not in (nn.LayerNorm, FP32LayerNorm) or len(norm.normalized_shape) != 1:
        raise NotUnderstoodError(f"has the norm {type(norm).__name__}")
    return ops.Norm(norm.weight, norm.bias, norm.eps)


def norm_within(call: Call, adaptive: Any, kind: type) -> ops.Norm:
    """Of a plain adaptive norm, whose other work `modulation` may then do."""
    call.require_plain(adaptive)
    if not call.owns(adaptive, kind) or getattr(adaptive, "emb", None) is not None:
        raise NotUnderstoodError(f"has an unusual {type(adaptive).__name__}")
    return plain_norm(call, adaptive.norm)


def modulation(call: Call, adaptive: Any, time: Tensor, count: int) -> tuple[Tensor, ...]:
    """The shifts, scales and gates, each [samples, 1, channels]."""
    return layers.linear(call, adaptive.linear, adaptive.silu(time))[:, None].chunk(count, 2)


def normalise_jointly(
    norm: ops.Norm, text: tuple[Any, ...], picture: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """`ops.adaptive_norm` of two streams, each given by its other arguments: both totals, then one norm."""
    samples, words, channels = text[0].shape
    joint = text[0].new_empty((samples, words + picture[0].shape[1], channels))
    first, second = (
        ops.adaptive_norm(x, norm, *terms, out=place)[0]
        for (x, *terms), place in ((text, joint[:, :words]), (picture, joint[:, words:]))
    )
    return first, second, joint


def linear_gelu(call: Call, layer: Any, x: Tensor) -> Tensor:
    """With the GELU approximated by tanh."""
    if weights := call.weights(layer, nn.Linear):
        return ops.linear_gelu(x, *weights)
    return F.gelu(layers.linear(call, layer, x), approximate="tanh")


def feed_forward(call: Call, ff: Any, x: Tensor, in_chunks: bool = False) -> Tensor:
    if in_chunks or call.slice_elements:
        return torch.cat([_feed_forward(call, ff, piece) for piece in x.chunk(_CHUNKS, 1)], 1)
    return _feed_forward(call, ff, x)


def add_feed_forward(
    call: Call,
    norm: ops.Norm,
    ff: Any,
    x: Tensor,
    update: Tensor,
    terms: Any,
    in_chunks: bool = False,
) -> Tensor:
    """`terms` are the gate of `update`, then the feed-forward's shift, scale and gate."""
    gate, shift, scale, last_gate = terms
    x, hidden = ops.adaptive_norm(x, norm, scale, shift, update, gate)
    return ops.gated_sum(x, feed_forward(call, ff, hidden, in_chunks), last_gate)


def _feed_forward(call: Call, ff: Any, x: Tensor) -> Tensor:
    net: Any = tuple(ff.net) if call.owns(ff, FeedForward) else ()
    is_usual = len(net) in (3, 4) and all(call.owns(dropout, nn.Dropout) for dropout in net[1::2])
    if not (is_usual and call.owns(net[0], GELU) and net[0].approximate == "tanh"):
        return ff(x)
    return layers.linear(call, net[2], linear_gelu(call, net[0].proj, x))
