"""AnimateDiff's UNet: Stable Diffusion's, with a motion module after each layer.

Tokens stay [clips × frames, positions, channels] throughout. Only attention cares along which axis it runs.
"""

import re
from dataclasses import replace
from typing import Any

from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import FusedAttnProcessor2_0
from diffusers.models.embeddings import SinusoidalPositionalEmbedding
from diffusers.models.unets import unet_motion_model as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers, lora
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.dit.attention import project
from surestep.blocks.dit.layers import plain_norm
from surestep.blocks.projections import joint_layers
from surestep.blocks.unet import attention, resnet, transformer
from surestep.blocks.unet.feed_forward import add_feed_forward
from surestep.models import unet
from surestep.utils.signatures import by_name

_FOR_ATTENTION = {
    "encoder_hidden_states",
    "cross_attention_kwargs",
    "attention_mask",
    "encoder_attention_mask",
}
_KNOWN = _FOR_ATTENTION | {"hidden_states", "res_hidden_states_tuple", "temb", "upsample_size", "num_frames"}


def _motion_module(
    call: Call,
    module: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    num_frames: int = 1,
    cross_attention_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    if encoder_hidden_states is not None or cross_attention_kwargs:
        raise NotUnderstoodError("was given a prompt or attention arguments")
    # Unknown code anywhere within would expect diffusers' order of axes.
    if call.opaque:
        call.require_plain(*(inner for inner in module.modules() if inner is not module))
    for block in module.transformer_blocks:
        _require_usual(call, block, num_frames)
    norm, weights = module.norm, layers.affine_weights(call, module.norm, nn.GroupNorm)
    if not weights or any(
        type(lora.base_of(each)) is not nn.Linear for each in (module.proj_in, module.proj_out)
    ):
        raise NotUnderstoodError("has an unusual norm or projection")

    x = call.feature_map(hidden_states)
    hidden = ops.group_norm(x, *weights, norm.num_groups, norm.eps, frames=num_frames)
    tokens = layers.linear(call, module.proj_in, hidden.flatten(1, 2))
    del hidden
    for block in module.transformer_blocks:
        with call.source.acquire(block):
            tokens = _over_frames(call, block, tokens, num_frames)
    return transformer.from_tokens(call, module, tokens, x)


def _over_frames(call: Call, block: Any, x: Tensor, frames: int) -> Tensor:
    clips = len(x) // frames
    if _is_capturable(call, block):  # A user's processor expects diffusers' order of axes.
        by_lane = block(x.unflatten(0, (clips, frames)).transpose(1, 2).flatten(0, 1))
        return by_lane.unflatten(0, (clips, -1)).transpose(1, 2).flatten(0, 1)
    # The frame's embedding is added after the norm, so it is the shift of a modulation that does not scale.
    shift = call.parameter(block.pos_embed, "pe")[0, :frames, None].repeat(clips, 1, 1)
    scale, update = shift.new_zeros((1, 1, x.shape[2])), None
    for norm, attn in ((block.norm1, block.attn1), (block.norm2, block.attn2)):
        group = joint_layers(attn, False, type(attn.processor) is FusedAttnProcessor2_0)
        x, hidden = ops.adaptive_norm(
            x, plain_norm(call, norm), scale, shift, update, out_format=call.input_format(*group)
        )
        del update
        q, k, v = project(call, [(group, hidden)]).view(clips, frames * x.shape[1], -1).chunk(3, 2)
        del hidden
        mixed = ops.attention(q, k, v, attn.heads, lanes=x.shape[1])
        del q, k, v
        update = layers.linear(call, attn.to_out[0], mixed).reshape(x.shape)
        del mixed
    return add_feed_forward(call, block, block.norm3, block.ff, x, update, None)


def _is_capturable(call: Call, block: Any) -> bool:
    return block.attn1 in call.capturable or block.attn2 in call.capturable


def _require_usual(call: Call, block: Any, frames: int) -> None:
    if type(block) is not BasicTransformerBlock:
        raise NotUnderstoodError(f"has a {type(block).__name__}")
    if block.norm_type != "layer_norm" or type(block.pos_embed) is not SinusoidalPositionalEmbedding:
        raise NotUnderstoodError("has unusual norms or position embeddings")
    if frames > (most := call.parameter(block.pos_embed, "pe").shape[1]):
        raise NotUnderstoodError(f"was given {frames} frames, but has position embeddings for {most}")
    if _is_capturable(call, block):
        return
    for norm, attn in ((block.norm1, block.attn1), (block.norm2, block.attn2)):
        if attn is None or not attention.understands(call, attn, None) or attn.is_cross_attention:
            raise NotUnderstoodError("has an unusual attention over frames")
        plain_norm(call, norm)


def _up_block(call: Call, block: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Without copying each skip connection next to its input."""
    named = by_name(block, args, kwargs)
    temb, has_freeu = named.get("temb"), getattr(block, "b1", None)
    if (
        has_freeu
        or named.keys() - _KNOWN
        or not all(resnet.joins(call, each, temb) for each in block.resnets)
    ):
        # No fallback to report: the blocks within are still rewritten, and answer for themselves.
        return type(block).forward(block, *args, **kwargs)
    x, skips = named["hidden_states"], list(named["res_hidden_states_tuple"])
    for_attention = {name: value for name, value in named.items() if name in _FOR_ATTENTION}
    for index, inner in enumerate(block.resnets):
        x = resnet.run_joined(call, inner, x, skips.pop(), temb, None)
        if type(block) is source.CrossAttnUpBlockMotion:
            x = block.attentions[index](hidden_states=x, **for_attention, return_dict=False)[0]
        x = block.motion_modules[index](x, num_frames=named.get("num_frames", 1))
    for upsampler in block.upsamplers or ():
        x = upsampler(hidden_states=x, output_size=named.get("upsample_size"))
    return x


def _motion_example(module: Any) -> Example:
    channels = module.in_channels
    settings = {
        "num_attention_heads": module.num_attention_heads,
        "attention_head_dim": module.attention_head_dim,
        "in_channels": channels,
        "norm_num_groups": getattr(module.norm, "num_groups", 1),
        "positional_embeddings": "sinusoidal",
        "num_positional_embeddings": 4,
    }
    return Example(settings, {"hidden_states": Noise((6, channels, 5, 6)), "num_frames": 3})


def _up_example(block: Any) -> Example:
    # With few channels and no transformer layers: the blocks within have examples of their own.
    settings: dict[str, Any] = {"in_channels": 64, "prev_output_channel": 128, "out_channels": 32}
    settings |= {"temb_channels": 16, "num_layers": 2, "add_upsample": False}
    settings["temporal_transformer_layers_per_block"] = 0
    inputs: dict[str, Any] = {
        "hidden_states": Noise((2, 128, 5, 6)),
        "res_hidden_states_tuple": (Noise((2, 64, 5, 6)), Noise((2, 32, 5, 6))),
        "temb": Noise((2, 16)),
        "num_frames": 2,
    }
    if type(block) is source.CrossAttnUpBlockMotion:
        settings["transformer_layers_per_block"] = 0
    return Example(settings, inputs)


# The second attention is over frames too, so its keys and values read what its queries do.
_QUANTIZED_LAYERS = re.compile(
    rf"transformer_blocks\.\d+\.({attention.QUANTIZED_LAYERS.pattern}|attn2\.to_(k|v|qkv))"
)
_UP_BLOCK = Rewrite(_up_block, _up_example, calls_blocks=True)
UNET = replace(
    unet.CONDITIONAL,
    rewrites={
        **unet.CONDITIONAL.rewrites,
        # One that embeds positions is part of a motion module.
        BasicTransformerBlock: transformer.REWRITES[BasicTransformerBlock]._replace(
            applies=lambda block: block.pos_embed is None
        ),
        source.AnimateDiffTransformer3D: Rewrite(
            _motion_module, _motion_example, quantizes=_QUANTIZED_LAYERS, packs=attention.packs
        ),
        source.UpBlockMotion: _UP_BLOCK,
        source.CrossAttnUpBlockMotion: _UP_BLOCK,
    },
    per_frame=("encoder_hidden_states", "down_block_additional_residuals", "mid_block_additional_residual"),
)
