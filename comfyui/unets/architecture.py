"""Build the diffusers UNet that matches one of ComfyUI's, and pair their weights by name."""

from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch
from torch import nn

from ..families.base import UnsupportedError, Weights, renamed

_NAMES = (
    (r"^input_blocks\.0\.0\.", "conv_in."),
    (r"^time_embed\.", "time_embedding."),
    (r"^label_emb\.0\.", "class_embedding."),
    (r"(_embedding|time_pos_embed)\.0\.", r"\1.linear_1."),
    (r"(_embedding|time_pos_embed)\.2\.", r"\1.linear_2."),
    (r"^out\.0\.", "conv_norm_out."),
    (r"^out\.2\.", "conv_out."),
    (r"samplers\.0\.op\.", "samplers.0.conv."),
    (r"in_layers\.0", "norm1"),
    (r"in_layers\.2", "conv1"),
    (r"emb_layers\.1", "time_emb_proj"),
    (r"out_layers\.0", "norm2"),
    (r"out_layers\.3", "conv2"),
    (r"skip_connection", "conv_shortcut"),
)
_VIDEO_NAMES = (
    (r"^class_embedding", "add_embedding"),
    (r"(resnets\.\d+)\.(?!time_stack|time_mixer)", r"\1.spatial_res_block."),
    (r"(resnets\.\d+)\.time_stack", r"\1.temporal_res_block"),
    (r"time_stack", "temporal_transformer_blocks"),
)


@dataclass
class _Level:
    resnets: list[Any] = field(default_factory=list)
    attentions: list[Any] = field(default_factory=list)


def is_unet(core: Any) -> bool:
    return all(hasattr(core, name) for name in ("input_blocks", "middle_block", "output_blocks"))


def counterpart_of(core: Any) -> tuple[Any, dict[str, str]]:
    """The model on the meta device, and ComfyUI's name for each of its weights."""
    weights = dict(core.named_parameters())
    try:
        down, rules = _levels(core.input_blocks, "input_blocks", "down")
        up, up_rules = _levels(core.output_blocks, "output_blocks", "up")
        middle = ("resnets.0", "attentions.0", "resnets.1")
        rules += up_rules + [(rf"^middle_block\.{at}\.", f"mid_block.{to}.") for at, to in enumerate(middle)]
        is_video = hasattr(core.middle_block[0], "time_stack")
        with torch.device("meta"):
            unet = _build(weights, down, core.middle_block[1], up, is_video)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UnsupportedError("its UNet is not built like that of SD 1.5, SDXL or SVD") from None
    ours = renamed(weights, (*rules, *_NAMES, *_VIDEO_NAMES * is_video))
    names, own = dict(zip(ours, weights, strict=True)), dict(unet.named_parameters())
    for name in sorted(own.keys() | ours.keys()):
        if name not in own or name not in ours or own[name].shape != ours[name].shape:
            raise UnsupportedError(f"its UNet differs from the usual ones in {names.get(name, name)}")
    for path, norm in unet.named_modules():
        if isinstance(norm, nn.GroupNorm | nn.LayerNorm):  # diffusers' SVD has other values.
            norm.eps = core.get_submodule(names[f"{path}.weight"].removesuffix(".weight")).eps
    return unet.eval().requires_grad_(False), names


def _levels(blocks: Any, source: str, way: str) -> tuple[list[_Level], list[tuple[str, str]]]:
    """And the rules to rename them by. ComfyUI has one flat list, in which a resampler ends each level."""
    levels, rules = [_Level()], []
    for index, block in list(enumerate(blocks))[way == "down" :]:
        for place, layer in enumerate(block):
            level, prefix = levels[-1], f"{way}_blocks.{len(levels) - 1}"
            if hasattr(layer, "in_layers"):
                name = f"resnets.{len(level.resnets)}"
                level.resnets.append(layer)
            elif hasattr(layer, "transformer_blocks"):
                name = f"attentions.{len(level.attentions)}"
                level.attentions.append(layer)
            else:
                name = f"{way}samplers.0"
                levels.append(_Level())
            rules.append((rf"^{source}\.{index}\.{place}\.", f"{prefix}.{name}."))
    return levels, rules


def _build(weights: Weights, down: list[_Level], middle: Any, up: list[_Level], is_video: bool) -> Any:
    def types(levels: list[_Level], way: str) -> tuple[str, ...]:
        kind = "SpatioTemporal" if is_video else "2D"
        return tuple(f"{'CrossAttn' * bool(level.attentions)}{way}Block{kind}" for level in levels)

    # diffusers takes the middle's heads and depth from the last level.
    examples = [(level.attentions or [middle])[0] for level in down]
    heads = tuple(each.transformer_blocks[0].attn1.heads for each in examples)
    labels = weights.get("label_emb.0.0.weight")
    settings = {
        "in_channels": weights["input_blocks.0.0.weight"].shape[1],
        "out_channels": len(weights["out.2.weight"]),
        "down_block_types": types(down, "Down"),
        "up_block_types": types(up, "Up"),
        "block_out_channels": tuple(
            len(level.resnets[0].get_parameter("in_layers.2.weight")) for level in down
        ),
        "layers_per_block": len(down[0].resnets),
        "transformer_layers_per_block": tuple(len(each.transformer_blocks) for each in examples),
        "cross_attention_dim": middle.transformer_blocks[0].attn2.to_k.weight.shape[1],
        "projection_class_embeddings_input_dim": None if labels is None else labels.shape[1],
    }
    if is_video:
        unet = diffusers.UNetSpatioTemporalConditionModel(**settings, num_attention_heads=heads)
        unet.add_time_proj = nn.Identity()  # ComfyUI's `y` is embedded already.
        return unet
    return diffusers.UNet2DConditionModel(
        **settings,
        attention_head_dim=heads,
        use_linear_projection=middle.proj_in.weight.dim() == 2,
        class_embed_type=None if labels is None else "projection",
    )
