"""diffusers' `Attention`: within a transformer block, and on its own over an image."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from diffusers.models.attention_processor import (
    Attention,
    AttnProcessor2_0,
    FusedAttnProcessor2_0,
    IPAdapterAttnProcessor2_0,
)
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers, lora, projections
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.ops import FeatureMap
from surestep.utils.reasons import Code, Reason, has_processor
from surestep.weights.packing import packed

PROCESSORS = (AttnProcessor2_0, FusedAttnProcessor2_0, IPAdapterAttnProcessor2_0)
# A UNet's other matmuls are too small to pay for a pass that quantizes their input.
QUANTIZED_LAYERS = re.compile(r"attn1\.to_(q|k|v|qkv)|attn2\.to_q|ff(_in)?\.net\.0\.proj")


def understands(call: Call, attn: Any, context: Any) -> bool:
    """Whether `attend` may stand in for this layer of a transformer block. If not, the report says why."""
    if not call.owns(attn, Attention):
        return False
    if attn.group_norm is not None or attn.residual_connection or attn.rescale_output_factor != 1:
        reason: Reason | None = Reason("normalises, rescales or adds its own input")
    else:
        reason = _why_unusual(call, attn, context)
    if reason:
        call.fallbacks[attn] = reason
    return reason is None


def attend(
    call: Call, attn: Any, x: Tensor, context: Any = None, lanes: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """The layer's output, and the bias that the caller still has to add."""
    images: Sequence[Tensor] = ()
    if isinstance(context, tuple):
        context, images = context
    q, k, v = _project(call, attn, x, context)
    mixed = ops.attention(q, k, v, attn.heads, few_keys=context is not None, lanes=lanes)
    adapter = attn.processor
    for index, tokens in enumerate(images):
        tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])
        k, v = (layers.linear(call, layer[index], tokens) for layer in (adapter.to_k_ip, adapter.to_v_ip))
        scale = call.scale((adapter, index), adapter.scale[index])
        mixed = mixed + ops.attention(q, k, v, attn.heads, few_keys=True) * scale
    del q, k, v
    return layers.linear_apart(call, attn.to_out[0], mixed)


def input_format(call: Call, attn: Any, context: Any) -> ops.Format | None:
    """The quantized format in which `attend` takes its `x`, if there is one."""
    if not call.matmul_formats or type(attn.processor) is FusedAttnProcessor2_0:
        return None
    return call.input_format(attn.to_q, *((attn.to_k, attn.to_v) if context is None else ()))


def packs(block: nn.Module) -> Iterator[list[Any]]:
    """`attend` joins no biases."""
    return (group for group in projections.groups_in(block) if all(layer.bias is None for layer in group))


def call_layer(
    call: Call, attn: Any, x: Tensor, context: Any, mask: Tensor | None, extras: dict[str, Any]
) -> Tensor:
    """For a layer that `attend` may not stand in for."""
    # All that its own forward adds is a slow look at the processor's signature, to sift the extras.
    reason = call.opaque.get(attn)
    if not extras and type(attn) is Attention and reason and reason.code is Code.PROCESSOR:
        return attn.processor(attn, x, encoder_hidden_states=context, attention_mask=mask)
    return attn(x, encoder_hidden_states=context, attention_mask=mask, **extras)


def is_one_key(call: Call, attn: Any, norm: nn.Module, context: Any) -> bool:
    """With one key the softmax is 1, and the queries and their norm need not be computed."""
    return (
        isinstance(context, Tensor)
        and context.shape[1] == 1
        and type(attn) is Attention
        and type(attn.processor) is AttnProcessor2_0
        and not any(layer in call.opaque for layer in (norm, attn.to_q, attn.to_k, attn.to_out[0]))
    )


def attend_to_one_key(call: Call, attn: Any, context: Tensor) -> Tensor:
    """The output, the same at every position: [samples, 1, channels]."""
    return layers.linear(call, attn.to_out[0], layers.linear(call, attn.to_v, context))


def _project(call: Call, attn: Any, x: Tensor, context: Tensor | None) -> tuple[Tensor, ...]:
    if type(attn.processor) is FusedAttnProcessor2_0:
        if context is None:
            return layers.linear(call, attn.to_qkv, x).chunk(3, -1)
        return layers.linear(call, attn.to_q, x), *layers.linear(call, attn.to_kv, context).chunk(2, -1)
    if context is None:
        return _linears(call, (attn.to_q, attn.to_k, attn.to_v), x)
    q = layers.linear(call, attn.to_q, x)
    return q, *call.aside(lambda: _linears(call, (attn.to_k, attn.to_v), context), context)


def _linears(call: Call, group: Sequence[Any], x: Tensor) -> tuple[Tensor, ...]:
    found = [lora.projection(call, layer) for layer in group]
    usable = [projection for projection in found if projection and projection.bias is None]
    if len(usable) == len(group) and (joint := packed([each.weight for each in usable])) is not None:
        outputs = ops.linear(x, joint).chunk(len(group), -1)
        return tuple(each.add_terms(out, x) for each, out in zip(usable, outputs, strict=True))
    return tuple(layers.linear(call, layer, x) for layer in group)


def _why_unusual(call: Call, attn: Any, context: Any) -> Reason | None:
    processor = attn.processor
    if type(processor) not in PROCESSORS:
        return has_processor(processor)
    if (attn.spatial_norm, attn.norm_q, attn.norm_k, attn.norm_cross) != (None,) * 4:
        return Reason("has extra norms")
    if call.opaque and attn.to_out[1] in call.opaque:
        return call.opaque[attn.to_out[1]].after("has a dropout that")
    if type(processor) is not IPAdapterAttnProcessor2_0:
        return (
            None
            if context is None or (isinstance(context, Tensor) and context.dim() == 3)
            else Reason("has an unusual context")
        )
    if not isinstance(context, tuple) or len(context[1]) != len(processor.scale):
        return Reason("was not given one embedding for each IP-Adapter")
    if not all(isinstance(scale, int | float) for scale in processor.scale):
        return Reason("has an IP-Adapter scale for each mask")
    return None


def _over_image(
    call: Call,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if attn in call.capturable:
        return type(attn).forward(
            attn, hidden_states.contiguous(), encoder_hidden_states, attention_mask, **kwargs
        )
    if hidden_states.dim() != 4 or encoder_hidden_states is not None or attention_mask is not None:
        raise NotUnderstoodError("is not unmasked self-attention over an image")
    if kwargs.keys() - {"temb"}:  # Only a spatial norm reads that.
        raise NotUnderstoodError(f"was given unknown arguments: {', '.join(kwargs)}")
    if reason := _why_unusual(call, attn, None):
        raise NotUnderstoodError(reason)
    call.require_plain(attn.group_norm, attn.to_out[0])
    x = call.feature_map(hidden_states)
    update, bias = attend(call, attn, layers.group_norm(call, attn.group_norm, x).flatten(1, 2))
    out = ops.finish(update.view(x.values.shape), bias, x.values if attn.residual_connection else None)
    if attn.rescale_output_factor != 1:
        out = FeatureMap(out.values.div_(attn.rescale_output_factor))
    return call.hand_on(out)


def _example(attn: Any) -> Example:
    settings = {
        "query_dim": attn.query_dim,
        "heads": attn.heads,
        "dim_head": attn.inner_dim // attn.heads,
        "norm_num_groups": getattr(attn.group_norm, "num_groups", 1),
        "residual_connection": True,
        "bias": True,
    }
    return Example(settings, {"hidden_states": Noise((2, attn.query_dim, 5, 6))})


REWRITES = {
    Attention: Rewrite(_over_image, _example, packs=packs, applies=lambda attn: attn.group_norm is not None)
}
