"""Chroma's blocks: FLUX's, but with a mask, and with modulations that the model hands them ready-made."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_chroma as source
from torch import Tensor

from surestep.blocks.call import Call, Example, Noise, Rewrite
from surestep.blocks.dit import layers
from surestep.models import flux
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
    norms = flux.double_norms(call, block, source.ChromaAdaLayerNormZeroPruned)
    terms = temb[:, :6].split(1, 1), temb[:, 6:].split(1, 1)
    streams, extras = (hidden_states, encoder_hidden_states), joint_attention_kwargs or {}
    given = {"image_rotary_emb": image_rotary_emb, "attention_mask": _pair_mask(call, attention_mask)}
    return flux.run_double(call, block, streams, norms, terms, extras, **given)


def _single(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    attention_mask: Tensor | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    norm = layers.norm_within(call, block.norm, source.ChromaAdaLayerNormZeroSinglePruned)
    terms, extras = temb.split(1, 1), joint_attention_kwargs or {}
    given = {"image_rotary_emb": image_rotary_emb, "attention_mask": _pair_mask(call, attention_mask)}
    return flux.run_single(call, block, [hidden_states], norm, terms, extras, **given)[0]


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
    processors=flux.PROCESSORS,
    parallel="batch",
)
