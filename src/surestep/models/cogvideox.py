"""CogVideoX's block. Text and video share its layers, and differ in their modulation."""

from typing import Any

import torch
from diffusers.models.attention_processor import (
    Attention,
    CogVideoXAttnProcessor2_0,
    FusedCogVideoXAttnProcessor2_0,
)
from diffusers.models.normalization import CogVideoXLayerNormZero
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock
from torch import Tensor

from surestep import ops
from surestep.blocks.call import Call, Example, Noise
from surestep.blocks.dit import attention, layers
from surestep.blocks.dit.attention import Stream
from surestep.blocks.layers import linear
from surestep.models.spec import Inputs, diffusion_transformer

_PROCESSORS = (CogVideoXAttnProcessor2_0, FusedCogVideoXAttnProcessor2_0)


def _block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, attn, extras = hidden_states, encoder_hidden_states, block.attn1, attention_kwargs or {}
    first, second = (
        layers.norm_within(call, each, CogVideoXLayerNormZero) for each in (block.norm1, block.norm2)
    )
    lengths = text.shape[1], x.shape[1]

    shift, scale, gate, text_shift, text_scale, text_gate = layers.modulation(call, block.norm1, temb, 6)
    is_ours = attention.understands(call, attn, Attention, _PROCESSORS, extras)
    out_format = attention.input_format(call, attn) if is_ours else None
    _, hidden_text = ops.adaptive_norm(text, first, text_scale, text_shift, out_format=out_format)
    _, hidden = ops.adaptive_norm(x, first, scale, shift, out_format=out_format)
    if is_ours:
        mixed = attention.attend(call, attn, Stream(hidden_text), Stream(hidden, _moved(image_rotary_emb, x)))
        text_update, update = linear(call, attn.to_out[0], mixed).split_with_sizes(lengths, 1)
        del mixed
    else:
        update, text_update = attn(
            hidden_states=hidden,
            encoder_hidden_states=hidden_text,
            image_rotary_emb=image_rotary_emb,
            **extras,
        )
    del hidden

    shift, scale, last_gate, text_shift, text_scale, last_text_gate = layers.modulation(
        call, block.norm2, temb, 6
    )
    text, x, hidden = layers.normalise_jointly(
        second,
        (text, text_scale, text_shift, text_update, text_gate),
        (x, scale, shift, update, gate),
        layers.feed_forward_format(call, block.ff),
    )
    text_update, update = layers.feed_forward(call, block.ff, hidden).split_with_sizes(lengths, 1)
    return ops.gated_sum(x, update, last_gate), ops.gated_sum(text, text_update, last_text_gate)


def _moved(tables: Any, x: Tensor) -> ops.Rope | None:
    """The pipeline makes them, perhaps on another device."""
    return tables and tuple(torch.as_tensor(table, device=x.device) for table in tables)


def _example(block: Any) -> Example:
    heads, channels = block.attn1.heads, block.attn1.inner_dim
    settings = {
        "dim": channels,
        "num_attention_heads": heads,
        "attention_head_dim": channels // heads,
        "time_embed_dim": 16,
        "attention_bias": True,
        "ff_inner_dim": 64,
    }
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "encoder_hidden_states": Noise((2, 7, channels)),
        "temb": Noise((2, 16)),
        "image_rotary_emb": (Noise((30, channels // heads)),) * 2,
    }
    return Example(settings, inputs)


TRANSFORMER = diffusion_transformer(
    inputs=Inputs("hidden_states", "timestep", "encoder_hidden_states", shared=("image_rotary_emb",)),
    lora_scale_arg="attention_kwargs",
    rewrites={CogVideoXBlock: layers.block_rewrite(_block, _example)},
    processors=_PROCESSORS,
    parallel="batch",
)
