"""Chroma's blocks: FLUX's, but with a mask, and with modulations that the model hands them ready-made."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_chroma as source
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise, Rewrite
from surestep.blocks.dit import attention, layers
from surestep.blocks.dit.attention import Stream
from surestep.blocks.layers import linear
from surestep.models.flux import understands
from surestep.models.spec import Inputs, diffusion_transformer


def _double(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    attention_mask: Tensor | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, attn, extras = hidden_states, encoder_hidden_states, block.attn, joint_attention_kwargs or {}
    norm, text_norm = (
        layers.norm_within(call, each, source.ChromaAdaLayerNormZeroPruned)
        for each in (block.norm1, block.norm1_context)
    )
    last_norm, last_text_norm = (layers.plain_norm(call, each) for each in (block.norm2, block.norm2_context))
    shift, scale, *terms = temb[:, :6].split(1, 1)
    text_shift, text_scale, *text_terms = temb[:, 6:].split(1, 1)
    is_ours, mask = understands(call, attn, extras), _pair_mask(call, attention_mask)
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
            mask=mask,
        )
        text_update = linear(call, attn.to_add_out, mixed[:, :words])
        update, adapted = linear(call, attn.to_out[0], mixed[:, words:]), []
        del mixed
    else:
        update, text_update, *adapted = attn(
            hidden_states=hidden,
            encoder_hidden_states=hidden_text,
            image_rotary_emb=image_rotary_emb,
            attention_mask=mask,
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
    temb: Tensor,
    image_rotary_emb: Any = None,
    attention_mask: Tensor | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    x, attn, extras = hidden_states, block.attn, joint_attention_kwargs or {}
    norm = layers.norm_within(call, block.norm, source.ChromaAdaLayerNormZeroSinglePruned)
    shift, scale, gate = temb.split(1, 1)
    is_ours, mask = understands(call, attn, extras), _pair_mask(call, attention_mask)
    is_usual = call.owns(block.act_mlp, nn.GELU) and block.act_mlp.approximate == "tanh"
    out_format = attention.input_format(call, attn, block.proj_mlp) if is_ours and is_usual else None
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    if is_ours:
        mixed = attention.attend(call, attn, Stream(hidden, image_rotary_emb), mask=mask)
    else:
        mixed = attn(hidden_states=hidden, image_rotary_emb=image_rotary_emb, attention_mask=mask, **extras)
    if is_usual:
        update = layers.through_gelu(call, block.proj_mlp, block.proj_out, hidden, beside=mixed)
    else:
        update = block.proj_out(torch.cat([mixed, block.act_mlp(block.proj_mlp(hidden))], 2))
    return layers.clipped(ops.gated_sum(x, update, gate))


def _pair_mask(call: Call, tokens: Tensor | None) -> Tensor | None:
    """From a mask of tokens to one of queries and keys, made once for all blocks.

    The dtype must stay. The pipeline sends floats, which diffusers adds to the scores, so they hide nothing.
    """
    if tokens is None:
        return None
    if (pairs := call.recall("pair mask", tokens)) is None:
        pairs = (tokens.unsqueeze(2) * tokens.unsqueeze(1)).unsqueeze(1)
        call.remember("pair mask", tokens, pairs)
    return pairs


def _embedding(call: Call, block: Any, timestep: Tensor) -> Tensor:
    """diffusers embeds the zero guidance on the host and copies it over, which a CUDA graph forbids."""
    time = block.time_proj(timestep)
    guidance = block.guidance_proj(torch.zeros_like(timestep, dtype=torch.int64))
    indices = call.parameter(block, "mod_proj")
    parts = time[:, None], guidance[:, None], indices
    return torch.cat([part.to(timestep).expand(len(timestep), len(indices), -1) for part in parts], 2)


def _example(block: Any) -> Example:
    heads, width = block.attn.heads, block.attn.head_dim
    channels, is_single = heads * width, isinstance(block, source.ChromaSingleTransformerBlock)
    inputs = {
        "hidden_states": Noise((2, 37 if is_single else 30, channels)),
        "temb": Noise((2, 3 if is_single else 12, channels)),
        "image_rotary_emb": (Noise((37, width)),) * 2,
        "attention_mask": Noise((2, 37)),
    }
    if not is_single:
        inputs["encoder_hidden_states"] = Noise((2, 7, channels))
    return Example({"dim": channels, "num_attention_heads": heads, "attention_head_dim": width}, inputs)


def _embedding_example(block: Any) -> Example:
    return Example({"num_channels": block.time_proj.num_channels, "out_dim": 5}, {"timestep": Noise((2,))})


TRANSFORMER = diffusion_transformer(
    inputs=Inputs("hidden_states", "timestep", "encoder_hidden_states", shared=("img_ids", "txt_ids")),
    lora_scale_arg="joint_attention_kwargs",
    rewrites={
        source.ChromaTransformerBlock: layers.block_rewrite(_double, _example),
        source.ChromaSingleTransformerBlock: layers.block_rewrite(_single, _example),
        source.ChromaCombinedTimestepTextProjEmbeddings: Rewrite(
            _embedding, _embedding_example, is_block=False
        ),
    },
    processors=(FluxAttnProcessor,),
    parallel="batch",
)
