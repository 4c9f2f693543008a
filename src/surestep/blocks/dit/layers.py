"""The norms and feed-forwards that diffusion transformers have in common."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm, RMSNorm
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers, projections
from surestep.blocks.call import Call, Example, NotUnderstoodError, Rewrite

_CHUNKS = 16
_QUANTIZED_LAYERS = re.compile(r"attn\d?\.(to|add)_\w+(\.0)?|ff\w*\.net\.(0\.proj|2)|proj_mlp|proj_out")


def block_rewrite(forward: Callable[..., Any], example: Callable[[Any], Example]) -> Rewrite:
    """For a block whose layers have the names that diffusers usually gives them."""
    return Rewrite(forward, example, quantizes=_QUANTIZED_LAYERS, packs=projections.groups_in)


def plain_norm(call: Call, norm: Any) -> ops.Norm:
    call.require_plain(norm)
    if type(norm) not in (nn.LayerNorm, FP32LayerNorm) or len(norm.normalized_shape) != 1:
        raise NotUnderstoodError(f"has the norm {type(norm).__name__}")
    return ops.Norm(*call.weight_and_bias(norm), norm.eps)


def plain_rms_norm(call: Call, norm: Any) -> ops.Norm:
    call.require_plain(norm)
    is_usual = type(norm) in (nn.RMSNorm, RMSNorm) and norm.eps is not None
    if not is_usual or getattr(norm, "bias", None) is not None:
        raise NotUnderstoodError(f"has an unusual {type(norm).__name__}")
    return ops.Norm(call.parameter(norm, "weight"), None, norm.eps)


def norm_within(call: Call, adaptive: Any, cls: type) -> ops.Norm:
    """Of a plain adaptive norm, whose other work `modulation` may then do."""
    call.require_plain(adaptive)
    if not call.owns(adaptive, cls) or getattr(adaptive, "emb", None) is not None:
        raise NotUnderstoodError(f"has an unusual {type(adaptive).__name__}")
    return plain_norm(call, adaptive.norm)


def modulation(call: Call, adaptive: Any, time: Tensor, count: int) -> tuple[Tensor, ...]:
    """The shifts, scales and gates, each [samples, 1, channels]."""
    terms = call.aside(lambda: layers.linear(call, adaptive.linear, adaptive.silu(time)), time)
    return terms[:, None].chunk(count, 2)


def normalise_jointly(
    norm: ops.Norm, text: tuple[Any, ...], image: tuple[Any, ...], out_format: ops.Format | None
) -> tuple[Tensor, Tensor, Any]:
    """`ops.adaptive_norm` of two streams, each given by its other arguments: both totals, then one norm."""
    samples, words, channels = text[0].shape
    joint = ops.empty_tokens((samples, words + image[0].shape[1], channels), text[0], out_format)
    first, second = (
        ops.adaptive_norm(x, norm, *terms, out=place)[0]
        for (x, *terms), place in ((text, joint[:, :words]), (image, joint[:, words:]))
    )
    return first, second, joint


def through_gelu(call: Call, first: Any, last: Any, x: Tensor, beside: Tensor | None = None) -> Tensor:
    """`last` of the channels of `beside`, followed by those of `gelu(first(x))`. The GELU is by tanh."""
    if out_format := call.input_format(last):
        quantized: Any = ops.quantize(beside, layers.linear(call, first, x), out_format)
        return layers.linear(call, last, quantized)
    if weights := call.weights(first, nn.Linear):
        wide = ops.linear_gelu(x, *weights)
    else:
        wide = F.gelu(layers.linear(call, first, x), approximate="tanh")
    if beside is not None and (weights := call.weights(last, nn.Linear)):
        return ops.joined_linear(beside[None], wide[None], *weights)[0]
    return layers.linear(call, last, wide if beside is None else torch.cat([beside, wide], 2))


def through_swiglu(
    call: Call, last: Any, gate: Tensor, value: Tensor, beside: Tensor | None = None, overwrite: bool = False
) -> Tensor:
    """`last` of the channels of `beside`, followed by those of `silu(gate) × value`.

    With `overwrite`, that product may take the place of `gate`.
    """
    if not call.input_format(last) and (weights := call.weights(last, nn.Linear)):
        wide = ops.swiglu(gate, value, gate if overwrite else None)
        if beside is None:
            return ops.linear(wide.flatten(0, 1), *weights).unflatten(0, wide.shape[:2])
        return ops.joined_linear(beside[None], wide[None], *weights)[0]
    wide = ops.swiglu(gate, value)
    return layers.linear(call, last, wide if beside is None else torch.cat([beside, wide], 2))


def feed_forward(call: Call, ff: Any, x: Tensor, in_chunks: bool = False) -> Tensor:
    linears = _usual_layers(call, ff)

    def run(rows: Tensor) -> Tensor:
        return ff(rows) if linears is None else through_gelu(call, *linears, rows)

    if in_chunks or call.slice_elements:
        return torch.cat([run(piece) for piece in x.chunk(_CHUNKS, 1)], 1)
    return run(x)


def feed_forward_format(call: Call, ff: Any) -> ops.Format | None:
    """The quantized format in which `feed_forward` takes its `x`, if there is one."""
    linears = _usual_layers(call, ff) if call.matmul_formats else None
    return call.input_format(linears[0]) if linears else None


def add_feed_forward(
    call: Call, norm: ops.Norm, ff: Any, x: Tensor, update: Tensor, terms: Any, in_chunks: bool = False
) -> Tensor:
    """`terms` are the gate of `update`, then the feed-forward's shift, scale and gate."""
    gate, shift, scale, last_gate = terms
    x, hidden = ops.adaptive_norm(
        x, norm, scale, shift, update, gate, out_format=feed_forward_format(call, ff)
    )
    return ops.gated_sum(x, feed_forward(call, ff, hidden, in_chunks), last_gate)


def clipped(x: Tensor) -> Tensor:
    """In place. Several models keep fp16 tokens finite this way."""
    return x.clamp_(-65504, 65504) if x.dtype == torch.float16 else x


def _usual_layers(call: Call, ff: Any) -> tuple[Any, Any] | None:
    """The two linear layers, if nothing but that GELU lies between them."""
    net: Any = tuple(ff.net) if call.owns(ff, FeedForward) else ()
    is_usual = len(net) in (3, 4) and all(call.owns(dropout, nn.Dropout) for dropout in net[1::2])
    if is_usual and call.owns(net[0], GELU) and net[0].approximate == "tanh":
        return net[0].proj, net[2]
    return None
