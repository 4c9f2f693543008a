"""FLUX's blocks: those with a stream each for the text and the image, and those with one for both."""

from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise
from surestep.blocks.dit import attention, layers
from surestep.blocks.dit.attention import Stream
from surestep.blocks.layers import linear
from surestep.models.spec import diffusion_transformer


def _double(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, attn, extras = hidden_states, encoder_hidden_states, block.attn, joint_attention_kwargs or {}
    norm, text_norm = (
        layers.norm_within(call, each, AdaLayerNormZero) for each in (block.norm1, block.norm1_context)
    )
    last_norm, last_text_norm = (layers.plain_norm(call, each) for each in (block.norm2, block.norm2_context))
    shift, scale, *terms = layers.modulation(call, block.norm1, temb, 6)
    text_shift, text_scale, *text_terms = layers.modulation(call, block.norm1_context, temb, 6)
    is_ours = understands(call, attn, extras)
    out_format = attention.input_format(call, attn, with_added=True) if is_ours else None
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    _, hidden_text = ops.adaptive_norm(text, text_norm, text_scale, text_shift, out_format=out_format)
    if is_ours:
        words, tables = text.shape[1], image_rotary_emb
        mixed = attention.attend(
            call,
            attn,
            Stream(hidden_text, tables and (tables[0][:words], tables[1][:words]), is_added=True),
            Stream(hidden, tables and (tables[0][words:], tables[1][words:])),
        )
        text_update = linear(call, attn.to_add_out, mixed[:, :words])
        update, adapted = linear(call, attn.to_out[0], mixed[:, words:]), []
        del mixed
    else:
        update, text_update, *adapted = attn(
            hidden_states=hidden,
            encoder_hidden_states=hidden_text,
            image_rotary_emb=image_rotary_emb,
            **extras,
        )
    del hidden
    x = layers.add_feed_forward(call, last_norm, block.ff, x, update, terms)
    text = layers.add_feed_forward(call, last_text_norm, block.ff_context, text, text_update, text_terms)
    return layers.clipped(text), x + adapted[0] if adapted else x


def _single(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, attn, extras = hidden_states, encoder_hidden_states, block.attn, joint_attention_kwargs or {}
    norm = layers.norm_within(call, block.norm, AdaLayerNormZeroSingle)
    shift, scale, gate = layers.modulation(call, block.norm, temb, 3)
    is_ours = understands(call, attn, extras)
    is_usual = call.owns(block.act_mlp, nn.GELU) and block.act_mlp.approximate == "tanh"
    out_format = attention.input_format(call, attn, block.proj_mlp) if is_ours and is_usual else None
    *_, hidden = layers.normalise_jointly(norm, (text, scale, shift), (x, scale, shift), out_format)
    if is_ours:
        mixed = attention.attend(call, attn, Stream(hidden, image_rotary_emb))
    else:
        mixed = attn(hidden_states=hidden, image_rotary_emb=image_rotary_emb, **extras)
    if is_usual:
        update = layers.through_gelu(call, block.proj_mlp, block.proj_out, hidden, beside=mixed)
    else:
        update = block.proj_out(torch.cat([mixed, block.act_mlp(block.proj_mlp(hidden))], 2))
    words = text.shape[1]
    return (
        layers.clipped(ops.gated_sum(text, update[:, :words], gate)),
        layers.clipped(ops.gated_sum(x, update[:, words:], gate)),
    )


def understands(call: Call, attn: Any, extras: dict[str, Any]) -> bool:
    return attention.understands(call, attn, source.FluxAttention, (source.FluxAttnProcessor,), extras)


def _example(block: Any) -> Example:
    heads, width = block.attn.heads, block.attn.head_dim
    channels = heads * width
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "encoder_hidden_states": Noise((2, 7, channels)),
        "temb": Noise((2, channels)),
        "image_rotary_emb": (Noise((37, width)),) * 2,
    }
    return Example({"dim": channels, "num_attention_heads": heads, "attention_head_dim": width}, inputs)


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="joint_attention_kwargs",
    rewrites={
        source.FluxTransformerBlock: layers.block_rewrite(_double, _example),
        source.FluxSingleTransformerBlock: layers.block_rewrite(_single, _example),
    },
    processors=(source.FluxAttnProcessor,),
    parallel="sequence",
)
