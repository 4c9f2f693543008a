"""The blocks of Stable Diffusion 3 and 3.5, and of their ControlNets."""

from dataclasses import replace
from typing import Any

import torch
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.attention_processor import (
    Attention,
    AttnProcessor2_0,
    FusedJointAttnProcessor2_0,
    JointAttnProcessor2_0,
    SD3IPAdapterJointAttnProcessor2_0,
)
from diffusers.models.normalization import AdaLayerNormContinuous, AdaLayerNormZero, SD35AdaLayerNormZeroX
from diffusers.models.transformers.transformer_sd3 import SD3SingleTransformerBlock
from torch import Tensor

from surestep import ops
from surestep.blocks.call import Call, Example, Noise
from surestep.blocks.dit import attention, layers
from surestep.blocks.dit.attention import Stream
from surestep.blocks.layers import linear
from surestep.models.spec import diffusion_transformer

_PROCESSORS = (JointAttnProcessor2_0, FusedJointAttnProcessor2_0)
_ADAPTER = SD3IPAdapterJointAttnProcessor2_0
_ADAPTER_ARGUMENTS = "ip_hidden_states", "temb"


def _block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor]:
    x, text, extras = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    is_dual, is_last = block.use_dual_attention, block.context_pre_only
    norm = layers.norm_within(call, block.norm1, SD35AdaLayerNormZeroX if is_dual else AdaLayerNormZero)
    text_cls = AdaLayerNormContinuous if is_last else AdaLayerNormZero
    text_norm = layers.norm_within(call, block.norm1_context, text_cls)
    last_norm = layers.plain_norm(call, block.norm2)
    last_text_norm = None if is_last else layers.plain_norm(call, block.norm2_context)

    shift, scale, gate, *terms = layers.modulation(call, block.norm1, temb, 9 if is_dual else 6)
    if is_last:
        text_scale, text_shift, *text_terms = layers.modulation(call, block.norm1_context, temb, 2)
    else:
        text_shift, text_scale, *text_terms = layers.modulation(call, block.norm1_context, temb, 6)
    out_format = _input_format(call, block.attn, extras, with_added=True)
    _, hidden_text = ops.adaptive_norm(text, text_norm, text_scale, text_shift, out_format=out_format)
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    update, text_update = _attend_jointly(call, block.attn, hidden, hidden_text, extras)
    if is_dual:
        *terms, shift, scale, second_gate = terms
        out_format = _input_format(call, block.attn2, extras, with_added=False)
        _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
        x = ops.gated_sum(x, update, gate)
        update, gate = _attend_alone(call, block.attn2, hidden, extras), second_gate
    in_chunks = block._chunk_size is not None
    x = layers.add_feed_forward(call, last_norm, block.ff, x, update, (gate, *terms), in_chunks)
    if last_text_norm is None:
        return None, x
    ff = block.ff_context
    return layers.add_feed_forward(call, last_text_norm, ff, text, text_update, text_terms, in_chunks), x


def _single(call: Call, block: Any, hidden_states: Tensor, temb: Tensor) -> Tensor:
    """SD3.5 Large's ControlNets read no text."""
    norm = layers.norm_within(call, block.norm1, AdaLayerNormZero)
    last_norm = layers.plain_norm(call, block.norm2)
    shift, scale, *terms = layers.modulation(call, block.norm1, temb, 6)
    out_format = _input_format(call, block.attn, {}, with_added=False)
    _, hidden = ops.adaptive_norm(hidden_states, norm, scale, shift, out_format=out_format)
    update = _attend_alone(call, block.attn, hidden, {})
    del hidden
    return layers.add_feed_forward(call, last_norm, block.ff, hidden_states, update, terms)


def _understands(call: Call, attn: Any, extras: dict[str, Any]) -> bool:
    if _has_ip_adapter(call, attn):
        unknown = [name for name in extras if name not in _ADAPTER_ARGUMENTS]
        return attention.understands(call, attn, Attention, (_ADAPTER,), unknown)
    # The fused processor leaves out the norms of q and k, which `attend` would apply.
    has_norms = getattr(attn, "norm_q", None) is not None
    processors = (JointAttnProcessor2_0,) if has_norms else _PROCESSORS
    return attention.understands(call, attn, Attention, processors, extras)


def _has_ip_adapter(call: Call, attn: Any) -> bool:
    adapter: Any = getattr(attn, "processor", None)
    if type(adapter) is not _ADAPTER or not call.owns(adapter, _ADAPTER):
        return False
    norms = adapter.norm_q, adapter.norm_k, adapter.norm_ip_k
    return all(attention.is_usual_norm(norm) and call.owns(norm, type(norm)) for norm in norms)


def _input_format(call: Call, attn: Any, extras: dict[str, Any], with_added: bool) -> ops.Format | None:
    is_ours = call.matmul_formats and _understands(call, attn, extras)
    return attention.input_format(call, attn, with_added=with_added) if is_ours else None


def _attend_jointly(call: Call, attn: Any, x: Tensor, text: Tensor, extras: dict[str, Any]) -> Any:
    if not _understands(call, attn, extras):
        return attn(hidden_states=x, encoder_hidden_states=text, **extras)
    x, text = _mix(call, attn, extras, Stream(x), Stream(text, is_added=True))
    if not attn.context_pre_only:
        text = linear(call, attn.to_add_out, text)
    return linear(call, attn.to_out[0], x), text


def _attend_alone(call: Call, attn: Any, x: Tensor, extras: dict[str, Any]) -> Tensor:
    if not _understands(call, attn, extras):
        return attn(hidden_states=x, **extras)
    return linear(call, attn.to_out[0], _mix(call, attn, extras, Stream(x))[0])


def _mix(call: Call, attn: Any, extras: dict[str, Any], *streams: Stream) -> tuple[Tensor, ...]:
    """Each stream's tokens before its last projection. The image's come first."""
    lengths, adapter = [stream.x.shape[1] for stream in streams], attn.processor
    joint, adapted = attention.project_streams(call, attn, *streams), None
    if extras.get("ip_hidden_states") is not None and adapter.scale != 0:
        adapted = _attend_to_image(call, attn, joint[:, : lengths[0]], **extras)
    x, *others = attention.attend_projected(call, attn, joint, *streams).split_with_sizes(lengths, 1)
    return x if adapted is None else x + adapted * adapter.scale, *others


def _attend_to_image(
    call: Call, attn: Any, qkv: Tensor, ip_hidden_states: Tensor, temb: Any = None
) -> Tensor:
    """An IP-Adapter's attention: to the latents and to its image at once, with norms of its own."""
    adapter, count = attn.processor, qkv.shape[1]
    image = adapter.norm_ip(ip_hidden_states, temb=temb)
    q, k, v = qkv.chunk(3, 2)
    q = q.clone(memory_format=torch.contiguous_format)
    k, v = (
        torch.cat([own, linear(call, layer, image).view(len(own), -1, own.shape[2])], 1)
        for own, layer in ((k, adapter.to_k_ip), (v, adapter.to_v_ip))
    )
    for heads, norm in (
        (q, adapter.norm_q),
        (k[:, :count], adapter.norm_k),
        (k[:, count:], adapter.norm_ip_k),
    ):
        ops.head_norm(heads, attn.inner_dim // attn.heads, attention.settings_of(call, norm), None)
    return ops.attention(q, k, v, attn.heads)


def _example(block: Any) -> Example:
    heads, channels = block.attn.heads, block.attn.inner_dim
    settings = {
        "dim": channels,
        "num_attention_heads": heads,
        "attention_head_dim": channels // heads,
        "context_pre_only": block.context_pre_only,
        "qk_norm": block.attn.norm_q and "rms_norm",
        "use_dual_attention": block.use_dual_attention,
    }
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "encoder_hidden_states": Noise((2, 7, channels)),
        "temb": Noise((2, channels)),
    }
    return Example(settings, inputs)


def _single_example(block: Any) -> Example:
    heads, channels = block.attn.heads, block.attn.inner_dim
    settings = {"dim": channels, "num_attention_heads": heads, "attention_head_dim": channels // heads}
    return Example(settings, {"hidden_states": Noise((2, 30, channels)), "temb": Noise((2, channels))})


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="joint_attention_kwargs",
    rewrites={JointTransformerBlock: layers.block_rewrite(_block, _example)},
    # The last is that of the IP-Adapter's projection, which never calls it.
    processors=(*_PROCESSORS, _ADAPTER, AttnProcessor2_0),
    parallel="batch",
)
CONTROLNET = replace(
    TRANSFORMER,
    role="controlnet",
    inputs=TRANSFORMER.inputs._replace(strength="conditioning_scale"),
    rewrites={
        **TRANSFORMER.rewrites,
        SD3SingleTransformerBlock: layers.block_rewrite(_single, _single_example),
    },
)
