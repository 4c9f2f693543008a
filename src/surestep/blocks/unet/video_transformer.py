"""SVD's transformer: a block over each frame's positions, then one over each position's frames.

Tokens stay [clips × frames, positions, channels] throughout. Only attention cares along which axis it runs.
"""

import re
from typing import Any

import torch
from diffusers.models.attention import TemporalBasicTransformerBlock
from diffusers.models.transformers.transformer_temporal import (
    TransformerSpatioTemporalModel,
    TransformerTemporalModelOutput,
)
from torch import Tensor

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.unet import attention
from surestep.blocks.unet.feed_forward import add_feed_forward
from surestep.blocks.unet.time_mixer import require_usual_mixer, temporal_share
from surestep.blocks.unet.transformer import from_tokens, to_tokens


def _model(
    call: Call,
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    image_only_indicator: Any = None,
    return_dict: bool = True,
) -> Any:
    clips, frames = image_only_indicator.shape
    context = encoder_hidden_states[::frames]
    for block in model.temporal_transformer_blocks:
        _require_usual(call, block, context)
    require_usual_mixer(call, model.time_mixer)

    share = temporal_share(call, model.time_mixer, image_only_indicator)
    x = call.feature_map(hidden_states)
    tokens = to_tokens(call, model, x)
    frame_numbers = torch.arange(frames, device=tokens.device).repeat(clips)
    position = model.time_pos_embed(model.time_proj(frame_numbers).to(tokens.dtype))
    for spatial, temporal in zip(model.transformer_blocks, model.temporal_transformer_blocks, strict=True):
        tokens = spatial(tokens, encoder_hidden_states=encoder_hidden_states)
        with call.source.acquire(temporal):
            tokens = ops.blend(tokens, _over_frames(call, temporal, tokens, position, context), share)
    out = from_tokens(call, model, tokens, x)
    return TransformerTemporalModelOutput(sample=out) if return_dict else (out,)


def _over_frames(call: Call, block: Any, tokens: Tensor, position: Tensor, context: Tensor) -> Tensor:
    samples, positions, channels = tokens.shape
    if _is_capturable(call, block):  # A user's processor expects diffusers' order of axes.
        by_lane = context[:, None].expand(-1, positions, -1, -1).flatten(0, 1)
        return block(tokens + position[:, None], samples // len(context), by_lane)
    x = add_feed_forward(call, block, block.norm_in, block.ff_in, tokens, None, position)
    out_format = attention.input_format(call, block.attn1, None)
    x, hidden = layers.layer_norm(
        call, block.norm1, x.view(len(context), -1, channels), out_format=out_format
    )
    update, bias = attention.attend(call, block.attn1, hidden, lanes=positions)
    del hidden
    if block.attn2 is not None:
        if attention.is_one_key(call, block.attn2, block.norm2, context):
            bias = ops.add_biases(bias, attention.attend_to_one_key(call, block.attn2, context))
        else:
            x, hidden = layers.layer_norm(call, block.norm2, x, update, bias)
            update, bias = attention.attend(call, block.attn2, hidden, context)
            del hidden
    return add_feed_forward(call, block, block.norm3, block.ff, x, update, bias).view(tokens.shape)


def _is_capturable(call: Call, block: Any) -> bool:
    is_usual = type(block) is TemporalBasicTransformerBlock
    return (
        bool(call.capturable)
        and is_usual
        and (block.attn1 in call.capturable or block.attn2 in call.capturable)
    )


def _require_usual(call: Call, block: Any, context: Tensor) -> None:
    # Unknown code anywhere in this block would expect diffusers' order of axes.
    if call.opaque:
        call.require_plain(*block.modules())
    if _is_capturable(call, block):
        return
    usual = type(block) is TemporalBasicTransformerBlock and block.is_res
    if not usual or not attention.understands(call, block.attn1, None):
        raise NotUnderstoodError("has an unusual block over frames")
    if block.attn2 is not None and not attention.understands(call, block.attn2, context):
        raise NotUnderstoodError("has an unusual cross-attention over frames")


def _example(model: Any) -> Example:
    channels = model.inner_dim
    settings = {
        "num_attention_heads": model.num_attention_heads,
        "attention_head_dim": model.attention_head_dim,
        "in_channels": channels,
        "cross_attention_dim": 32,
    }
    inputs = {
        "hidden_states": Noise((6, channels, 5, 6)),
        "encoder_hidden_states": Noise((6, 1, 32)),
        "image_only_indicator": [[0, 0, 0], [0, 1, 0]],
    }
    return Example(settings, inputs)


_QUANTIZED_LAYERS = re.compile(rf"temporal_transformer_blocks\.\d+\.({attention.QUANTIZED_LAYERS.pattern})")
REWRITES = {
    TransformerSpatioTemporalModel: Rewrite(
        _model, _example, quantizes=_QUANTIZED_LAYERS, packs=attention.packs
    )
}
