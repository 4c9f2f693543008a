"""Residual blocks over pictures, and over pictures and frames."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.resnet import AlphaBlender, ResnetBlock2D, SpatioTemporalResBlock, TemporalResnetBlock
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, Noise, NotUnderstoodError, Rewrite, Specimen, refuse_extras
from surestep.ops import Picture


def _resnet(
    call: Call, block: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    refuse_extras(args, kwargs)
    call.require_plain(block.dropout)
    # A VAE's blocks have the kind "group", and no time embedding.
    usual_kinds = ("default", "group") if block.time_emb_proj is None else ("default",)
    if (
        block.upsample is not None
        or block.downsample is not None
        or block.time_embedding_norm not in usual_kinds
    ):
        raise NotUnderstoodError("resamples, or scales by the time embedding")
    if temb is not None and block.time_emb_proj is None:
        raise NotUnderstoodError("was given a time embedding that it does not project")
    x = call.picture(input_tensor)
    hidden = layers.group_norm(call, block.norm1, x, block.nonlinearity)
    inner, bias = layers.conv_apart(call, block.conv1, hidden)
    del hidden
    if block.time_emb_proj is not None:
        bias = layers.add_biases(bias, _time_bias(call, block, temb))
    hidden = layers.group_norm(call, block.norm2, inner, block.nonlinearity, bias, overwrite=True)
    del inner
    shortcut, shortcut_bias = x.values, None
    if block.conv_shortcut is not None:
        shortcut, shortcut_bias = layers.pointwise_apart(call, block.conv_shortcut, shortcut)
    out = layers.conv(call, block.conv2, hidden, shortcut, shortcut_bias)
    if block.output_scale_factor != 1:
        out = Picture(out.values.div_(block.output_scale_factor))
    return call.hand_on(out)


def _time_bias(call: Call, block: Any, temb: Any) -> Tensor:
    if getattr(block, "skip_time_act", False):
        activated = temb
    elif not call.owns(block.nonlinearity, nn.SiLU):
        activated = block.nonlinearity(temb)
    elif (activated := call.recall("time", temb)) is None:
        activated = F.silu(temb)
        call.remember("time", temb, activated)
    return layers.linear(call, block.time_emb_proj, activated)


def _spatio_temporal_resnet(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    temb: Tensor | None = None,
    image_only_indicator: Any = None,
) -> Tensor:
    temporal = block.temporal_res_block
    _require_usual_temporal(call, temporal)
    share = temporal_share(call, block.time_mixer, image_only_indicator)
    frames = image_only_indicator.shape[-1]

    def normalise(norm: Any, x: Picture, **options: Any) -> Tensor:
        return ops.group_norm(
            x, norm.weight, norm.bias, norm.num_groups, norm.eps, frames=frames, silu=True, **options
        )

    x = call.picture(block.spatial_res_block(hidden_states, temb))
    inner = ops.conv_over_frames(normalise(temporal.norm1, x), temporal.conv1.weight, None, frames)
    bias = temporal.conv1.bias
    if temporal.time_emb_proj is not None:
        bias = layers.add_biases(bias, _time_bias(call, temporal, temb))
    hidden = normalise(temporal.norm2, inner, bias=bias, overwrite=True)
    # Blending x with x + h is x + share × h.
    out = ops.conv_over_frames(hidden, temporal.conv2.weight, temporal.conv2.bias, frames, x.values, share)
    return call.hand_on(out)


def _require_usual_temporal(call: Call, block: Any) -> None:
    call.require_plain(block, *block.children())
    kinds = tuple(map(type, (block, block.norm1, block.norm2, block.conv1, block.conv2, block.nonlinearity)))
    usual = (TemporalResnetBlock, nn.GroupNorm, nn.GroupNorm, nn.Conv3d, nn.Conv3d, nn.SiLU)
    if (
        kinds != usual
        or block.conv_shortcut is not None
        or not all(map(_slides_over_frames, (block.conv1, block.conv2)))
    ):
        raise NotUnderstoodError("has unusual layers over frames")


def _slides_over_frames(conv: nn.Conv3d) -> bool:
    settings = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
    return settings == ((3, 1, 1), (1, 1, 1), (1, 0, 0), (1, 1, 1), 1, "zeros")


def temporal_share(call: Call, mixer: Any, image_only_indicator: Tensor) -> Tensor:
    """The weight that `mixer` gives its temporal input, in fp32, for each frame of each clip."""
    if not call.owns(mixer, AlphaBlender) or mixer.merge_strategy not in (
        "fixed",
        "learned",
        "learned_with_images",
    ):
        raise NotUnderstoodError("has an unusual time mixer")
    alpha = mixer.mix_factor.float()
    if mixer.merge_strategy != "fixed":
        alpha = alpha.sigmoid()
    if mixer.merge_strategy == "learned_with_images":
        alpha = torch.where(image_only_indicator.flatten() != 0, 1.0, alpha)
    share = alpha if mixer.switch_spatial_to_temporal_mix else 1 - alpha
    return share.expand(image_only_indicator.numel())


def _resnet_specimen(block: Any) -> Specimen:
    timed = block.time_emb_proj is not None
    settings = {
        "in_channels": block.in_channels,
        "out_channels": block.out_channels,
        "temb_channels": 16 if timed else None,
        "groups": getattr(block.norm1, "num_groups", 1),
    }
    inputs = {"input_tensor": Noise((2, block.in_channels, 5, 6)), "temb": Noise((2, 16)) if timed else None}
    return Specimen(settings, inputs)


def _spatio_temporal_specimen(block: Any) -> Specimen:
    channels = block.temporal_res_block.out_channels
    timed = block.temporal_res_block.time_emb_proj is not None
    settings = {
        "in_channels": channels,
        "temb_channels": 16 if timed else None,
        "merge_strategy": block.time_mixer.merge_strategy,
        "switch_spatial_to_temporal_mix": block.time_mixer.switch_spatial_to_temporal_mix,
    }
    inputs = {
        "hidden_states": Noise((6, channels, 5, 6)),
        "temb": Noise((6, 16)) if timed else None,
        "image_only_indicator": [[0, 0, 0], [0, 1, 0]],
    }
    return Specimen(settings, inputs)


REWRITES = {
    ResnetBlock2D: Rewrite(_resnet, _resnet_specimen),
    SpatioTemporalResBlock: Rewrite(_spatio_temporal_resnet, _spatio_temporal_specimen),
}
