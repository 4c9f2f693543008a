"""Residual blocks over images, and over images and frames."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D, SpatioTemporalResBlock, TemporalResnetBlock
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite, refuse_extras
from surestep.blocks.unet.time_mixer import require_usual_mixer, temporal_share
from surestep.ops import FeatureMap


def _resnet(
    call: Call, block: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    refuse_extras(args, kwargs)
    _require_usual(call, block, temb)
    return call.hand_on(over_image(call, block, call.feature_map(input_tensor), None, temb))


def _spatio_temporal_resnet(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    temb: Tensor | None = None,
    image_only_indicator: Any = None,
) -> Tensor:
    _require_usual_temporal(call, block)
    spatial = call.feature_map(block.spatial_res_block(hidden_states, temb))
    return call.hand_on(over_frames(call, block, spatial, temb, image_only_indicator))


def is_usual(call: Call, block: Any, temb: Tensor | None) -> bool:
    """Whether `over_image`, and for a video `over_frames`, may stand in for calling `block`."""
    if call.opaque or call.failed_probe:
        return False
    try:
        if type(block) is SpatioTemporalResBlock:
            _require_usual_temporal(call, block)
            block = block.spatial_res_block
        if type(block) is not ResnetBlock2D:
            return False
        _require_usual(call, block, temb)
    except NotUnderstoodError:
        return False
    return True


def joins(call: Call, block: Any, temb: Tensor | None) -> bool:
    """Whether `run_joined` may stand in for calling `block`."""
    if not is_usual(call, block, temb):
        return False
    block = spatial_part(block)
    has_plain_norm = layers.affine_weights(call, block.norm1, nn.GroupNorm) is not None
    return has_plain_norm and layers.pointwise_weights(call, block.conv_shortcut) is not None


def spatial_part(block: Any) -> Any:
    return block.spatial_res_block if type(block) is SpatioTemporalResBlock else block


def run_joined(
    call: Call, block: Any, x: Tensor, skip: Tensor, temb: Tensor | None, image_only_indicator: Any
) -> Tensor:
    """`block` on the channels of `x` followed by those of `skip`."""
    out = over_image(call, spatial_part(block), call.feature_map(x), call.feature_map(skip), temb)
    if type(block) is SpatioTemporalResBlock:
        out = over_frames(call, block, out, temb, image_only_indicator)
    return call.hand_on(out)


def start_image(
    call: Call, block: Any, x: FeatureMap, joined: FeatureMap | None = None
) -> tuple[FeatureMap, Tensor | None]:
    """The first convolution's output, and the bias still to add."""
    hidden = layers.group_norm(call, block.norm1, x, block.nonlinearity, joined=joined, reader=block.conv1)
    return layers.conv_apart(call, block.conv1, hidden)


def over_image(
    call: Call,
    block: Any,
    x: FeatureMap,
    joined: FeatureMap | None = None,
    temb: Tensor | None = None,
    inner_moments: Tensor | None = None,
) -> FeatureMap:
    """Where `x` is a band, `inner_moments` are those of `start_image` on the whole image."""
    inner, bias = start_image(call, block, x, joined)
    if inner_moments is not None:
        inner = FeatureMap(inner.values, inner_moments)
    time = _project_time(call, block, temb)
    hidden = layers.group_norm(
        call, block.norm2, inner, block.nonlinearity, bias, time, overwrite=True, reader=block.conv2
    )
    del inner
    shortcut, projection = x.values, block.conv_shortcut
    if joined is not None:
        weight, bias = call.weight_and_bias(projection)
        shortcut = ops.joined_linear(x.values, joined.values, weight.flatten(1), bias)
    elif projection is not None:
        shortcut = layers.pointwise(call, projection, shortcut)
    out = layers.conv(call, block.conv2, hidden, shortcut)
    return out if block.output_scale_factor == 1 else FeatureMap(out.values.div_(block.output_scale_factor))


def start_frames(call: Call, block: Any, x: FeatureMap, frames: int) -> FeatureMap:
    """The first convolution over frames, without its bias."""
    temporal = block.temporal_res_block
    hidden = _normalise(call, temporal.norm1, temporal.conv1, x, frames)
    return layers.conv_over_frames(call, temporal.conv1, hidden, None, frames)


def over_frames(
    call: Call,
    block: Any,
    x: FeatureMap,
    temb: Tensor | None,
    image_only_indicator: Tensor,
    inner_moments: Tensor | None = None,
) -> FeatureMap:
    """Where `x` is a band, `inner_moments` are those of `start_frames` on the whole image."""
    temporal, frames = block.temporal_res_block, image_only_indicator.shape[-1]
    inner = start_frames(call, block, x, frames)
    if inner_moments is not None:
        inner = FeatureMap(inner.values, inner_moments)
    time = _project_time(call, temporal, temb)
    last, bias = temporal.conv2, call.parameter(temporal.conv1, "bias")
    hidden = _normalise(call, temporal.norm2, last, inner, frames, bias=bias, time=time, overwrite=True)
    del inner
    # Blending x with x + h is x + share × h.
    share = temporal_share(call, block.time_mixer, image_only_indicator)
    return layers.conv_over_frames(call, last, hidden, call.parameter(last, "bias"), frames, x.values, share)


def _normalise(call: Call, norm: Any, reader: nn.Module, x: FeatureMap, frames: int, **options: Any) -> Any:
    settings = (*call.weight_and_bias(norm), norm.num_groups, norm.eps)
    return ops.group_norm(
        x, *settings, frames=frames, silu=True, out_format=layers.conv_input_format(call, reader), **options
    )


def _project_time(call: Call, block: Any, temb: Any) -> Tensor | None:
    projection = block.time_emb_proj
    if projection is None:
        return None

    def project() -> Tensor:
        if getattr(block, "skip_time_act", False):
            activated = temb
        elif not call.owns(block.nonlinearity, nn.SiLU):
            activated = block.nonlinearity(temb)
        elif (activated := call.recall("SiLU", temb)) is None:
            activated = F.silu(temb)
            call.remember("SiLU", temb, activated)
        return layers.linear(call, projection, activated)

    return call.aside(project, temb)


def _require_usual(call: Call, block: Any, temb: Tensor | None) -> None:
    call.require_plain(block.dropout)
    is_timed = block.time_emb_proj is not None
    if block.upsample is not None or block.downsample is not None:
        raise NotUnderstoodError("resamples")
    # A VAE's blocks have the setting "group", and no time embedding.
    if block.time_embedding_norm != "default" and (is_timed or block.time_embedding_norm != "group"):
        raise NotUnderstoodError("does not simply add the time embedding")
    if temb is not None and not is_timed:
        raise NotUnderstoodError("was given a time embedding that it does not project")


def _require_usual_temporal(call: Call, pair: Any) -> None:
    require_usual_mixer(call, pair.time_mixer)
    block = pair.temporal_res_block
    call.require_plain(block, *block.children())
    classes = tuple(
        map(type, (block, block.norm1, block.norm2, block.conv1, block.conv2, block.nonlinearity))
    )
    usual = (TemporalResnetBlock, nn.GroupNorm, nn.GroupNorm, nn.Conv3d, nn.Conv3d, nn.SiLU)
    if (
        classes != usual
        or block.conv_shortcut is not None
        or not all(map(layers.has_resnet_filter, (block.conv1, block.conv2)))
    ):
        raise NotUnderstoodError("has unusual layers over frames")


def _resnet_example(block: Any) -> Example:
    timed = block.time_emb_proj is not None
    settings = {
        "in_channels": block.in_channels,
        "out_channels": block.out_channels,
        "temb_channels": 16 if timed else None,
        "groups": getattr(block.norm1, "num_groups", 1),
        "groups_out": getattr(block.norm2, "num_groups", 1),
    }
    inputs = {"input_tensor": Noise((2, block.in_channels, 5, 6)), "temb": Noise((2, 16)) if timed else None}
    return Example(settings, inputs)


def _spatio_temporal_example(block: Any) -> Example:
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
    return Example(settings, inputs)


REWRITES = {
    ResnetBlock2D: Rewrite(_resnet, _resnet_example),
    SpatioTemporalResBlock: Rewrite(_spatio_temporal_resnet, _spatio_temporal_example, calls_blocks=True),
}
