"""HunyuanVideo 1.5's block. The prompt's padding comes last, so attention leaves it out and needs no mask."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.normalization import AdaLayerNormZero
from diffusers.models.transformers import transformer_hunyuan_video15 as source
from torch import Tensor

from surestep import ops
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, refuse_extras
from surestep.blocks.dit import attention, layers
from surestep.blocks.dit.backends import is_native, takes_uneven_shards
from surestep.blocks.layers import linear
from surestep.blocks.projections import joint_layers
from surestep.models.spec import TokenPlan, diffusion_transformer


def _block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    refuse_extras(args, kwargs)
    x, text, attn = hidden_states, encoder_hidden_states, block.attn
    if attention_mask is None or attention_mask.shape != text.shape[:2]:
        raise NotUnderstoodError("was not given a mask of the prompt's tokens")
    norm, text_norm = (
        layers.norm_within(call, each, AdaLayerNormZero) for each in (block.norm1, block.norm1_context)
    )
    last_norm, last_text_norm = (layers.plain_norm(call, each) for each in (block.norm2, block.norm2_context))
    shift, scale, *terms = layers.modulation(call, block.norm1, temb, 6)
    text_shift, text_scale, *text_terms = layers.modulation(call, block.norm1_context, temb, 6)
    is_ours = attention.understands(call, attn, Attention, (source.HunyuanVideo15AttnProcessor2_0,))
    # This processor never reads fused projections.
    groups = [joint_layers(attn, is_added) for is_added in (False, True)]
    out_format = call.input_format(*groups[0], *groups[1]) if is_ours else None
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    _, hidden_text = ops.adaptive_norm(text, text_norm, text_scale, text_shift, out_format=out_format)
    if is_ours:
        joint = attention.project(call, [(groups[0], hidden), (groups[1], hidden_text)])
        del hidden
        _normalize_heads(call, attn, joint[:, : x.shape[1]], (attn.norm_q, attn.norm_k), freqs_cis)
        _normalize_heads(call, attn, joint[:, x.shape[1] :], (attn.norm_added_q, attn.norm_added_k), None)
        mixed, mixed_text = _mix(call, attn, joint, attention_mask)
        del joint
        update, text_update = linear(call, attn.to_out[0], mixed), linear(call, attn.to_add_out, mixed_text)
        del mixed, mixed_text
    else:
        update, text_update = attn(
            hidden_states=hidden,
            encoder_hidden_states=hidden_text,
            attention_mask=attention_mask,
            image_rotary_emb=freqs_cis,
        )
        del hidden
    return (
        layers.add_feed_forward(call, last_norm, block.ff, x, update, terms),
        layers.add_feed_forward(call, last_text_norm, block.ff_context, text, text_update, text_terms),
    )


def _normalize_heads(call: Call, attn: Any, joint: Tensor, norms: tuple[Any, Any], rope: Any) -> None:
    for heads, norm in zip(joint.chunk(3, 2), norms, strict=False):
        ops.head_norm(heads, attn.inner_dim // attn.heads, attention.settings_of(call, norm), rope)


def _mix(call: Call, attn: Any, joint: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The video's tokens and the prompt's. A padded token attends to nothing, and so gets zeros."""
    words = mask.shape[1]
    start = joint.shape[1] - words
    # Other back ends read a mask each in their own way, so they get the one that diffusers gives them.
    lengths = _lengths(call, mask) if is_native(attn) or takes_uneven_shards(attn) else []
    if not lengths:
        tokens = F.pad(mask.bool(), (start, 0), value=True)
        pairs = tokens[:, None, :, None] & tokens[:, None, None]
        mixed = attention.mix(call, attn, *joint.chunk(3, 2), mask=pairs, is_shared=True)
        return mixed[:, :start], mixed[:, start:]
    videos, texts = [], []
    for sample, length in zip(joint.split(1), lengths, strict=True):
        q, k, v = sample[:, : start + length].chunk(3, 2)
        mixed = attention.mix(call, attn, q, k, v, is_shared=True)
        videos.append(mixed[:, :start])
        texts.append(F.pad(mixed[:, start:], (0, 0, 0, words - length)))
    return (videos[0], texts[0]) if len(joint) == 1 else (torch.cat(videos), torch.cat(texts))


def _lengths(call: Call, mask: Tensor) -> list[int]:
    """Of each prompt without its padding. Empty unless all padding comes last."""
    call.why_no_graph = "it reads the prompts' lengths on the host"
    if (lengths := call.recall("lengths", mask)) is None:
        rows = mask.bool().tolist()
        lengths = [sum(row) for row in rows]
        if any(any(row[length:]) for row, length in zip(rows, lengths, strict=True)):
            lengths = []
        call.remember("lengths", mask, lengths)
    return lengths


def _example(block: Any) -> Example:
    heads, channels = block.attn.heads, block.attn.inner_dim
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "encoder_hidden_states": Noise((2, 7, channels)),
        "temb": Noise((2, channels)),
        "attention_mask": [[1] * 7, [1] * 3 + [0] * 4],
        "freqs_cis": (Noise((30, channels // heads)),) * 2,
    }
    settings = {"num_attention_heads": heads, "attention_head_dim": channels // heads, "mlp_ratio": 1}
    return Example(settings, inputs)


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="attention_kwargs",
    rewrites={source.HunyuanVideo15TransformerBlock: layers.block_rewrite(_block, _example)},
    # The second is that of the prompt's refiner, which is too small to rewrite.
    processors=(source.HunyuanVideo15AttnProcessor2_0, AttnProcessor2_0),
    # The forward sorts the prompt's tokens by boolean indexing.
    graph_limit=None,
    parallel="sequence",
    token_plan=TokenPlan(
        {
            r"transformer_blocks\.0": {"hidden_states": 1, "encoder_hidden_states": 1},
            r"transformer_blocks\.\d+": {"attention_mask": 1, "freqs_cis": 0},
        },
        output="proj_out",
        needs_rewrites=True,  # diffusers' processor makes its mask of pairs from one process's tokens.
    ),
)
