"""FLUX's blocks: those with a stream each for the text and the image, and those with one for both.

Its ControlNet is made of the same blocks. Chroma and FLUX.2 vary them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise
from surestep.blocks.dit import attention, heads, layers
from surestep.blocks.dit.attention import Stream
from surestep.blocks.dit.backends import active_backend
from surestep.blocks.layers import linear
from surestep.models.spec import Inputs, TokenPlan, diffusion_transformer

PROCESSORS = (source.FluxAttnProcessor, source.FluxIPAdapterAttnProcessor)
# The model hands an IP-Adapter's tokens to every block. Those without the adapter ignore them.
_IP_TOKENS = "ip_hidden_states"
# What an IP-Adapter adds to the image, and its strength.
_Adapted = tuple[Tensor, Tensor | float]


def _double(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    norms = double_norms(call, block, AdaLayerNormZero)
    terms = [layers.modulation(call, each, temb, 6) for each in (block.norm1, block.norm1_context)]
    streams, extras = (hidden_states, encoder_hidden_states), joint_attention_kwargs or {}
    return run_double(call, block, streams, norms, terms, extras, image_rotary_emb=image_rotary_emb)


def _single(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, ...]:
    norm = layers.norm_within(call, block.norm, AdaLayerNormZeroSingle)
    terms = layers.modulation(call, block.norm, temb, 3)
    streams, extras = (encoder_hidden_states, hidden_states), joint_attention_kwargs or {}
    return run_single(call, block, streams, norm, terms, extras, image_rotary_emb=image_rotary_emb)


def double_norms(call: Call, block: Any, adaptive_cls: type) -> list[ops.Norm]:
    """The image's and the text's before attention, then theirs before the feed-forwards."""
    first = [layers.norm_within(call, each, adaptive_cls) for each in (block.norm1, block.norm1_context)]
    return first + [layers.plain_norm(call, each) for each in (block.norm2, block.norm2_context)]


def run_double(
    call: Call,
    block: Any,
    streams: tuple[Tensor, Tensor],
    norms: Sequence[ops.Norm],
    modulations: Sequence[Sequence[Tensor]],
    extras: dict[str, Any],
    **given: Any,
) -> tuple[Tensor, Tensor]:
    """The image comes first in `streams` and `modulations`. `given` is what the block passes to attention."""
    (x, text), attn = streams, block.attn
    norm, text_norm, last_norm, last_text_norm = norms
    (shift, scale, *terms), (text_shift, text_scale, *text_terms) = modulations
    is_adapted = extras.get(_IP_TOKENS) is not None and _has_ip_adapter(call, attn)
    is_ours = _understands(call, attn, extras, is_adapted)
    out_format = attention.input_format(call, attn, with_added=True) if is_ours else None
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    _, hidden_text = ops.adaptive_norm(text, text_norm, text_scale, text_shift, out_format=out_format)
    adapted: list[_Adapted] = []
    if is_ours:
        words, tables, mask = text.shape[1], given["image_rotary_emb"], given.get("attention_mask")
        if is_adapted:  # The adapter reads the queries before RoPE.
            q, k, v = heads.project(call, attn, *joint_streams(hidden_text, hidden, None))
            adapted += _attend_to_images(call, attn, q[:, words:], extras[_IP_TOKENS])
            ops.head_norm(q, attn.head_dim, None, tables)
            ops.head_norm(k, attn.head_dim, None, tables)
            mixed = attention.mix(call, attn, q, k, v, mask=mask, is_shared=True)
            del q, k, v
        else:
            mixed = attention.attend(call, attn, *joint_streams(hidden_text, hidden, tables), mask=mask)
        text_update = linear(call, attn.to_add_out, mixed[:, :words])
        update = linear(call, attn.to_out[0], mixed[:, words:])
        del mixed
    else:
        update, text_update, *rest = attn(
            hidden_states=hidden, encoder_hidden_states=hidden_text, **given, **extras
        )
        adapted += [(term, 1.0) for term in rest]
    del hidden
    x = layers.add_feed_forward(call, last_norm, block.ff, x, update, terms)
    text = layers.add_feed_forward(call, last_text_norm, block.ff_context, text, text_update, text_terms)
    for term, strength in adapted:
        x = x.addcmul(term, strength) if isinstance(strength, Tensor) else x.add(term, alpha=strength)
    return layers.clipped(text), x


def run_single(
    call: Call,
    block: Any,
    streams: Sequence[Tensor],
    norm: ops.Norm,
    modulation: Sequence[Tensor],
    extras: dict[str, Any],
    **given: Any,
) -> tuple[Tensor, ...]:
    """`streams` are the text and the image, or both in one. They come back in the same form."""
    (shift, scale, gate), attn = modulation, block.attn
    is_ours = _understands(call, attn, extras)
    is_usual = call.owns(block.act_mlp, nn.GELU) and block.act_mlp.approximate == "tanh"
    out_format = attention.input_format(call, attn, block.proj_mlp) if is_ours and is_usual else None
    lengths = [x.shape[1] for x in streams]
    if len(streams) == 1:
        _, hidden = ops.adaptive_norm(streams[0], norm, scale, shift, out_format=out_format)
    else:
        text, image = ((x, scale, shift) for x in streams)
        *_, hidden = layers.normalise_jointly(norm, text, image, out_format)
    if is_ours:
        stream = Stream(hidden, given["image_rotary_emb"])
        mixed = attention.attend(call, attn, stream, mask=given.get("attention_mask"))
    else:
        mixed = attn(hidden_states=hidden, **given, **extras)
    if is_usual:
        update = layers.through_gelu(call, block.proj_mlp, block.proj_out, hidden, beside=mixed)
    else:
        update = block.proj_out(torch.cat([mixed, block.act_mlp(block.proj_mlp(hidden))], 2))
    pairs = zip(streams, update.split_with_sizes(lengths, 1), strict=True)
    return tuple(layers.clipped(ops.gated_sum(x, part, gate)) for x, part in pairs)


def joint_streams(text: Tensor, image: Tensor, tables: Any) -> tuple[Stream, Stream]:
    """The RoPE tables have the text's rows first."""
    words = text.shape[1]
    return (
        Stream(text, tables and (tables[0][:words], tables[1][:words]), is_added=True),
        Stream(image, tables and (tables[0][words:], tables[1][words:])),
    )


def _understands(call: Call, attn: Any, extras: dict[str, Any], is_adapted: bool = False) -> bool:
    processors = PROCESSORS if is_adapted else (source.FluxAttnProcessor,)
    unknown = [name for name in extras if name != _IP_TOKENS]
    return attention.understands(call, attn, source.FluxAttention, processors, unknown)


def _has_ip_adapter(call: Call, attn: Any) -> bool:
    processor = getattr(attn, "processor", None)
    return isinstance(processor, nn.Module) and call.owns(processor, source.FluxIPAdapterAttnProcessor)


def _attend_to_images(call: Call, attn: Any, q: Tensor, images: Sequence[Tensor]) -> Iterator[_Adapted]:
    adapter = attn.processor
    is_native = (adapter._attention_backend or active_backend()) == "native"
    each_adapter = zip(images, adapter.scale, adapter.to_k_ip, adapter.to_v_ip, strict=False)
    for index, (tokens, strength, *projections) in enumerate(each_adapter):
        k, v = (linear(call, layer, tokens).view(len(q), -1, q.shape[2]) for layer in projections)
        if is_native:  # Every process has all of these keys, so none needs another's.
            mixed = ops.attention(q, k, v, attn.heads, few_keys=True)
        else:
            mixed = attention.mix(call, attn, q, k, v, is_shared=True)
        yield mixed, call.scale((adapter, index), strength)


def _example(block: Any) -> Example:
    count, width = block.attn.heads, block.attn.head_dim
    channels = count * width
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "encoder_hidden_states": Noise((2, 7, channels)),
        "temb": Noise((2, channels)),
        "image_rotary_emb": (Noise((37, width)),) * 2,
    }
    return Example({"dim": channels, "num_attention_heads": count, "attention_head_dim": width}, inputs)


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="joint_attention_kwargs",
    rewrites={
        source.FluxTransformerBlock: layers.block_rewrite(_double, _example),
        source.FluxSingleTransformerBlock: layers.block_rewrite(_single, _example),
    },
    processors=PROCESSORS,
    parallel="sequence",
    token_plan=TokenPlan({"": {"controlnet_block_samples": 1, "controlnet_single_block_samples": 1}}),
)
CONTROLNET = replace(
    TRANSFORMER,
    role="controlnet",
    inputs=Inputs(
        "hidden_states", "timestep", "encoder_hidden_states", "conditioning_scale", ("img_ids", "txt_ids")
    ),
    parallel="batch",
)
