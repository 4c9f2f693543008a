"""LTX-2's video VAE. It takes a whole clip at once, and pads it with its first and last frames."""

from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_ltx2 as source
from torch import Tensor, nn

from surestep.blocks import layers
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.vae import clips, patches
from surestep.blocks.vae.clips import PaddedConv, as_clip
from surestep.models.spec import causal_vae
from surestep.ops.clips import Activation, Padding

# diffusers 0.37 has the same classes under other names.
_DOWNSAMPLER = getattr(source, "LTXVideoDownsampler3d", None) or source.LTX2VideoDownsampler3d
_UPSAMPLER = getattr(source, "LTXVideoUpsampler3d", None) or source.LTX2VideoUpsampler3d


def _conv(call: Call, layer: Any, causal: bool | None) -> PaddedConv:
    clips.require_classes(call, (layer, source.LTX2VideoCausalConv3d))
    clips.require_classes(call, (layer.conv, nn.Conv3d))
    mode = layer.conv.padding_mode
    if mode not in ("zeros", "replicate", "reflect") or layer.kernel_size[0] != 3:
        raise NotUnderstoodError("has an unusual padding")
    clips.require_geometry(layer.conv, (3, 3, 3), (0, 1, 1), mode=mode)
    return PaddedConv(
        *call.weight_and_bias(layer.conv), Padding(2, 0, mode) if causal else Padding(1, 1, mode)
    )


def _activation(call: Call, norm: Any, nonlinearity: Any) -> Activation:
    clips.require_classes(call, (norm, source.PerChannelRMSNorm), (nonlinearity, nn.SiLU))
    if norm.channel_dim != 1:
        raise NotUnderstoodError("has an unusual norm")
    return Activation(norm.eps)


def _modulated(activations: list[Activation], table: Tensor, temb: Tensor) -> list[Activation]:
    """The table and the embedding have a shift and a scale for each activation."""
    terms = (temb.reshape(len(temb), *table.shape) + table).unbind(1)
    triples = zip(activations, terms[::2], terms[1::2], strict=True)
    return [each._replace(gain=1 + scale, shift=shift) for each, shift, scale in triples]


def _resnet(
    call: Call,
    block: Any,
    inputs: Tensor,
    temb: Tensor | None = None,
    generator: torch.Generator | None = None,
    causal: bool = True,
) -> Tensor:
    if any(call.parameter(block, f"per_channel_scale{index}") is not None for index in (1, 2)):
        raise NotUnderstoodError("injects noise")
    clips.require_classes(call, (block.dropout, nn.Dropout))
    convs = [_conv(call, conv, causal) for conv in (block.conv1, block.conv2)]
    activations = [_activation(call, norm, block.nonlinearity) for norm in (block.norm1, block.norm2)]
    if (table := call.parameter(block, "scale_shift_table")) is not None:
        if temb is None or temb.shape != (len(inputs), table.numel(), 1, 1, 1):
            raise NotUnderstoodError("was not given one time embedding for each clip")
        activations = _modulated(activations, table, temb)
    if block.norm3 is not None:
        clips.require_classes(call, (block.norm3, nn.LayerNorm))
    if block.conv_shortcut is not None:
        clips.require_pointwise(call, block.conv_shortcut)

    clip = shortcut = as_clip(inputs)
    if block.norm3 is not None:
        shortcut = layers.layer_norm(call, block.norm3, clip.flatten(1, 3))[1].view(clip.shape)
    if block.conv_shortcut is not None:
        shortcut = clips.pointwise(call, block.conv_shortcut, shortcut)
    return clips.hand_on(call, clips.resnet(clip, convs, activations, shortcut))


def _downsample(call: Call, block: Any, hidden_states: Tensor, causal: bool = True) -> Tensor:
    conv, size = _conv(call, block.conv, causal), block.stride
    if size[0] > 2:
        raise NotUnderstoodError("resamples in an unusual way")
    # The first frame is repeated to fill its patch, by the same pass that pads.
    (before, _, _), margin, extra = conv.padding, conv.padding.margin, size[0] - 1
    frames, height, width = hidden_states.shape[2:]
    conv = conv._replace(padding=conv.padding._replace(before=before + extra))
    padded = conv.pad(as_clip(hidden_states))
    clip = padded[:, before : before + extra + frames, margin : margin + height, margin : margin + width]
    out = patches.group_means(patches.split(clip, size).movedim(7, 4), block.group_size)
    out.unflatten(4, (-1, *size)).add_(patches.split(conv(padded), size).movedim(7, 4))
    return clips.hand_on(call, out)


def _upsample(call: Call, block: Any, hidden_states: Tensor, causal: bool = True) -> Tensor:
    conv, size, clip = _conv(call, block.conv, causal), block.stride, as_clip(hidden_states)
    packed = conv(conv.pad(clip)).unflatten(4, (-1, *size)).movedim(4, 7)
    if not block.residual:
        out = patches.join(packed)
    else:
        shortcut = clip.unflatten(4, (-1, *size)).movedim(4, 7)[..., None, :]
        lengths = (length * factor for length, factor in zip(clip.shape[1:4], size, strict=True))
        out, repeated = clip.new_empty((len(clip), *lengths, packed.shape[7])), (-1, shortcut.shape[8])
        torch.add(
            packed.unflatten(7, repeated), shortcut, out=patches.split(out, size).unflatten(7, repeated)
        )
    # With several clips the slice has gaps, which each block would close again.
    return clips.hand_on(call, out[:, size[0] - 1 :].contiguous())


def _encoder(call: Call, model: Any, hidden_states: Tensor, causal: bool | None = None) -> Tensor:
    causal = causal or model.is_causal
    first, last = (_conv(call, conv, causal) for conv in (model.conv_in, model.conv_out))
    activation = _activation(call, model.norm_out, model.conv_act)
    size = model.patch_size_t, model.patch_size, model.patch_size
    # Within a patch, columns come before rows.
    x = patches.split(hidden_states.movedim(1, 4), size).permute(0, 1, 2, 3, 7, 4, 6, 5).flatten(4)
    x = clips.hand_on(call, first(first.pad(x)))
    for block in (*model.down_blocks, model.mid_block):
        x = block(x, causal=causal)
    x = clips.as_output(last.unbiased(last.pad(as_clip(x), activation)), last.bias)
    # All latent channels share one variance.
    return torch.cat([x, x[:, -1:].expand(-1, x.shape[1] - 2, -1, -1, -1)], 1)


def _decoder(
    call: Call, model: Any, hidden_states: Tensor, temb: Tensor | None = None, causal: bool | None = None
) -> Tensor:
    causal = causal or model.is_causal
    first, last = (_conv(call, conv, causal) for conv in (model.conv_in, model.conv_out))
    activation = _activation(call, model.norm_out, model.conv_act)
    x = clips.hand_on(call, first(first.pad(as_clip(hidden_states))))
    if (multiplier := call.parameter(model, "timestep_scale_multiplier")) is not None:
        temb = temb * multiplier
    for block in (model.mid_block, *model.up_blocks):
        x = block(x, temb, causal=causal)
    if model.time_embedder is not None:
        unused = {"resolution": None, "aspect_ratio": None}
        timestep = temb.flatten()  # type: ignore[union-attr]
        embedding = model.time_embedder(timestep=timestep, batch_size=len(x), hidden_dtype=x.dtype, **unused)
        table = call.parameter(model, "scale_shift_table")
        (activation,) = _modulated([activation], table, embedding.view(len(x), -1))
    x = last.pad(as_clip(x), activation)
    size = model.patch_size_t, model.patch_size, model.patch_size
    packed, bias = (each.unflatten(-1, (-1, *size)) for each in (last.unbiased(x), last.bias))
    lengths = (length * factor for length, factor in zip(packed.shape[1:4], size, strict=True))
    out = x.new_empty((len(x), len(bias), *lengths))
    torch.add(packed, bias, out=patches.split(out.movedim(1, 4), size).permute(0, 1, 2, 3, 7, 4, 6, 5))
    return out


def _example(name: str, channels: int, layer: Any, settings: dict[str, Any], **inputs: Any) -> Example:
    """Causal and not, since each call chooses."""
    settings = settings | {"spatial_padding_mode": layer.conv.padding_mode}
    return Example(settings, {name: Noise((2, channels, 3, 4, 8)), **inputs}, _both_ways)


def _both_ways(forward: Any, inputs: dict[str, Any]) -> list[Tensor]:
    return [forward(**inputs, causal=causal) for causal in (False, True)]


def _resnet_example(block: Any) -> Example:
    channels, is_timed = block.conv1.in_channels, block.scale_shift_table is not None
    settings = {
        "in_channels": channels,
        "out_channels": block.conv1.out_channels,
        "timestep_conditioning": is_timed,
    }
    temb = Noise((2, 4 * channels, 1, 1, 1)) if is_timed else None
    return _example("inputs", channels, block.conv1, settings, temb=temb)


def _downsample_example(block: Any) -> Example:
    """Narrow, as the upsampler's is: its kernels are those of the resnets, and its weights are huge."""
    settings = {"in_channels": 16, "out_channels": 32, "stride": block.stride}
    return _example("hidden_states", 16, block.conv, settings)


def _upsample_example(block: Any) -> Example:
    settings = {"in_channels": 16, "stride": block.stride, "residual": block.residual}
    return _example("hidden_states", 16, block.conv, settings | {"upscale_factor": block.upscale_factor})


# Without blocks, which have probes of their own.
_BARE = {"block_out_channels": (), "layers_per_block": (0,), "is_causal": False}


def _encoder_example(model: Any) -> Example:
    settings = _BARE | {"out_channels": 16, "patch_size": 2}
    return _example("hidden_states", 3, model.conv_in, settings)


def _decoder_example(model: Any) -> Example:
    is_timed = model.time_embedder is not None
    settings = _BARE | {"in_channels": 16, "timestep_conditioning": is_timed, "upsample_factor": (1,)}
    settings |= {"block_out_channels": (16,), "layers_per_block": (0, 0), "spatio_temporal_scaling": (False,)}
    return _example("hidden_states", 16, model.conv_in, settings, temb=Noise((2,)) if is_timed else None)


VAE = causal_vae(
    rewrites={
        source.LTX2VideoResnetBlock3d: Rewrite(_resnet, _resnet_example),
        _DOWNSAMPLER: Rewrite(_downsample, _downsample_example),
        _UPSAMPLER: Rewrite(_upsample, _upsample_example),
        source.LTX2VideoEncoder3d: Rewrite(_encoder, _encoder_example, calls_blocks=True),
        source.LTX2VideoDecoder3d: Rewrite(_decoder, _decoder_example, calls_blocks=True),
    },
    fps=lambda config: 24,
)
