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
    return ops.Norm(*call.weight_and_bias(norm), norm.eps)


def norm_within(call: Call, adaptive: Any, kind: type) -> ops.Norm:
    """Of a plain adaptive norm, whose other work `modulation` may then do."""
    call.require_plain(adaptive)
    if not call.owns(adaptive, kind) or getattr(adaptive, "emb", None) is not None:
        raise NotUnderstoodError(f"has an unusual {type(adaptive).__name__}")
    return plain_norm(call, adaptive.norm)


def modulation(call: Call, adaptive: Any, time: Tensor, count: int) -> tuple[Tensor, ...]:
    """The shifts, scales and gates, each [samples, 1, channels]."""
    terms = call.aside(lambda: layers.linear(call, adaptive.linear, adaptive.silu(time)), time)
    return terms[:, None].chunk(count, 2)


def room_for(x: Tensor, quantizes: bool, rows: int | None = None) -> Any:
    """For the norm of `x`, which is in FP8 where only matmuls in FP8 will read it."""
    shape = (len(x), rows or x.shape[1], x.shape[2])
    return ops.Quantized.empty(shape, x) if quantizes else x.new_empty(shape)


def normalise_jointly(
    norm: ops.Norm, text: tuple[Any, ...], image: tuple[Any, ...], quantizes: bool
) -> tuple[Tensor, Tensor, Any]:
    """`ops.adaptive_norm` of two streams, each given by its other arguments: both totals, then one norm."""
    words = text[0].shape[1]
    joint = room_for(text[0], quantizes, words + image[0].shape[1])
    first, second = (
        ops.adaptive_norm(x, norm, *terms, out=place)[0]
        for (x, *terms), place in ((text, joint[:, :words]), (image, joint[:, words:]))
    )
    return first, second, joint


def through_gelu(call: Call, first: Any, last: Any, x: Tensor, beside: Tensor | None = None) -> Tensor:
    """`last` of the channels of `beside`, followed by those of `gelu(first(x))`. The GELU is by tanh."""
    if call.takes_fp8(last):
        return layers.linear(call, last, ops.quantize(beside, layers.linear(call, first, x)))  # type: ignore[arg-type]
    if weights := call.weights(first, nn.Linear):
        wide = ops.linear_gelu(x, *weights)
    else:
        wide = F.gelu(layers.linear(call, first, x), approximate="tanh")
    if beside is not None and (weights := call.weights(last, nn.Linear)):
        return ops.joined_linear(beside[None], wide[None], *weights)[0]
    return layers.linear(call, last, wide if beside is None else torch.cat([beside, wide], 2))


def feed_forward(call: Call, ff: Any, x: Tensor, in_chunks: bool = False) -> Tensor:
    linears = _usual_layers(call, ff)

    def run(rows: Tensor) -> Tensor:
        return ff(rows) if linears is None else through_gelu(call, *linears, rows)

    if in_chunks or call.slice_elements:
        return torch.cat([run(piece) for piece in x.chunk(_CHUNKS, 1)], 1)
    return run(x)


def feeds_in_fp8(call: Call, ff: Any) -> bool:
    return call.quantizes and (linears := _usual_layers(call, ff)) is not None and call.takes_fp8(linears[0])


def add_feed_forward(
    call: Call, norm: ops.Norm, ff: Any, x: Tensor, update: Tensor, terms: Any, in_chunks: bool = False
) -> Tensor:
    """`terms` are the gate of `update`, then the feed-forward's shift, scale and gate."""
    gate, shift, scale, last_gate = terms
    x, hidden = ops.adaptive_norm(
        x, norm, scale, shift, update, gate, out=room_for(x, feeds_in_fp8(call, ff))
    )
    return ops.gated_sum(x, feed_forward(call, ff, hidden, in_chunks), last_gate)


def _usual_layers(call: Call, ff: Any) -> tuple[Any, Any] | None:
    """The two linear layers, if nothing but that GELU lies between them."""
    net: Any = tuple(ff.net) if call.owns(ff, FeedForward) else ()
    is_usual = len(net) in (3, 4) and all(call.owns(dropout, nn.Dropout) for dropout in net[1::2])
    if is_usual and call.owns(net[0], GELU) and net[0].approximate == "tanh":
        return net[0].proj, net[2]
    return None
