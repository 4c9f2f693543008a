"""HunyuanVideo 1.5's VAE. It takes a whole clip at once, and pads it by repeating its edges."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_hunyuanvideo15 as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.vae import chains, clips, patches
from surestep.blocks.vae.bands import HALF
from surestep.blocks.vae.chains import Link
from surestep.blocks.vae.clips import PaddedConv, as_clip
from surestep.models.spec import causal_vae
from surestep.ops.clips import Activation, Padding

# The first frame stands alone, so its patches are flat even where the others' span two frames.
_FLAT, _CUBE = (1, 2, 2), (2, 2, 2)


def _conv(call: Call, layer: Any) -> PaddedConv:
    clips.require_classes(call, (layer, source.HunyuanVideo15CausalConv3d))
    clips.require_classes(call, (layer.conv, nn.Conv3d))
    clips.require_geometry(layer.conv, (3, 3, 3), (0, 0, 0))
    if (layer.pad_mode, layer.time_causal_padding) != ("replicate", (1, 1, 1, 1, 2, 0)):
        raise NotUnderstoodError("has an unusual padding")
    return PaddedConv(*call.weight_and_bias(layer.conv), Padding(2, 0, "replicate"))


def _gamma(call: Call, norm: Any) -> Tensor:
    clips.require_classes(call, (norm, source.HunyuanVideo15RMS_norm))
    gamma = call.parameter(norm, "gamma")
    is_usual = norm.channel_first and gamma.shape[1:] == (1, 1, 1) and norm.scale == len(gamma) ** 0.5
    if not is_usual or isinstance(norm.bias, Tensor) or norm.bias:
        raise NotUnderstoodError("has an unusual norm")
    return gamma.flatten()


def _activation(call: Call, norm: Any, nonlinearity: Any) -> Activation:
    clips.require_classes(call, (nonlinearity, nn.SiLU))
    return Activation(0.0, gain=_gamma(call, norm)[None])


def _resnet(call: Call, block: Any, hidden_states: Tensor) -> Tensor:
    convs = [_conv(call, conv) for conv in (block.conv1, block.conv2)]
    activations = [_activation(call, norm, block.nonlinearity) for norm in (block.norm1, block.norm2)]
    clip = shortcut = as_clip(hidden_states)
    if block.conv_shortcut is not None:
        clips.require_pointwise(call, block.conv_shortcut)
        shortcut = clips.pointwise(call, block.conv_shortcut, clip)
    return clips.hand_on(call, clips.resnet(clip, convs, activations, shortcut))


def _attention(call: Call, block: Any, x: Tensor) -> Tensor:
    """Each frame attends to those up to itself, which needs no mask and half the work."""
    gamma, projections = _gamma(call, block.norm), (block.to_q, block.to_k, block.to_v)
    for conv in (*projections, block.proj_out):
        clips.require_pointwise(call, conv)
    clip = as_clip(x)
    hidden = clip.new_empty(clip.shape)
    ops.pixel_norm(clip, None, gamma, float(block.norm.scale), False, hidden)
    q, k, v = (clips.pointwise(call, conv, hidden).flatten(2, 3) for conv in projections)
    for frame in range(clip.shape[1]):
        keys, values = (each[:, : frame + 1].flatten(1, 2) for each in (k, v))
        hidden[:, frame].flatten(1, 2).copy_(ops.attention(q[:, frame], keys, values, heads=1))
    return clips.hand_on(call, clips.pointwise(call, block.proj_out, hidden).add_(clip))


def _upsample(call: Call, block: Any, x: Tensor) -> Tensor:
    conv, over_frames = _conv(call, block.conv), block.add_temporal_upsample
    batch, depth, frames, height, width = x.shape
    if depth % (8 if over_frames else 4):
        raise NotUnderstoodError(f"has {depth} channels, which do not fill its patches")
    clip = as_clip(x)
    packed = conv(conv.pad(clip))
    frames, channels = (
        (2 * frames - 1, packed.shape[4] // 8) if over_frames else (frames, packed.shape[4] // 4)
    )
    out = clip.new_empty((batch, frames, 2 * height, 2 * width, channels))
    if over_frames:
        _unpack(packed[:, :1], clip[:, :1], _FLAT, out[:, :1])
        _unpack(packed[:, 1:], clip[:, 1:], _CUBE, out[:, 1:])
    else:
        _unpack(packed, clip, _FLAT, out)
    return clips.hand_on(call, out)


def _unpack(packed: Tensor, clip: Tensor, size: tuple[int, ...], out: Tensor) -> None:
    """Spread the channels of both over `out`'s patches, and add. Spare ones drop, and scarce ones repeat."""
    shortcut = clip.unflatten(4, (*size, -1))[..., None]
    repeated = (shortcut.shape[7], out.shape[4] // shortcut.shape[7])
    values = packed.unflatten(4, (*size, -1))[..., : out.shape[4]].unflatten(7, repeated)
    torch.add(values, shortcut, out=patches.split(out, size).unflatten(7, repeated))


def _downsample(call: Call, block: Any, x: Tensor) -> Tensor:
    conv, clip, group = _conv(call, block.conv), as_clip(x), block.group_size
    hidden = conv(conv.pad(clip))
    if not block.add_temporal_downsample:
        return clips.hand_on(call, _packed(hidden, clip, _FLAT, group))
    out = _packed(hidden[:, :1], clip[:, :1], _FLAT, group // 2, copies=2)
    if clip.shape[1] > 1:
        out = torch.cat([out, _packed(hidden[:, 1:], clip[:, 1:], _CUBE, group)], 1)
    return clips.hand_on(call, out)


def _packed(hidden: Tensor, clip: Tensor, size: tuple[int, ...], group: int, copies: int = 1) -> Tensor:
    """Each patch of `hidden` as channels, `copies` times over, plus the means of `clip`'s."""
    out = patches.group_means(patches.split(clip, size), group)
    out.unflatten(4, (copies, *size, hidden.shape[4])).add_(patches.split(hidden, size).unsqueeze(4))
    return out


def _encoder(call: Call, model: Any, hidden_states: Tensor, in_bands: bool = False) -> Tensor:
    first, last = (_conv(call, conv) for conv in (model.conv_in, model.conv_out))
    activation = _activation(call, model.norm_out, model.conv_act)

    def enter(video: Tensor) -> Tensor:
        return clips.hand_on(call, first(first.pad(as_clip(video))))

    if in_bands:
        links = [Link(enter, len(first.weight), reach=1), *_links(call, model.down_blocks)]
        x = chains.stream(links, hidden_states, call.slice_elements)
    else:
        x = enter(hidden_states)
        for block in model.down_blocks:
            x = block(x)
    clip = as_clip(model.mid_block(x))
    shortcut = clip.unflatten(4, (-1, model.group_size)).mean(5)
    return clips.from_clip(last(last.pad(clip, activation), shortcut)).contiguous()


def _decoder(call: Call, model: Any, hidden_states: Tensor, in_bands: bool = False) -> Tensor:
    first, last = (_conv(call, conv) for conv in (model.conv_in, model.conv_out))
    activation = _activation(call, model.norm_out, model.conv_act)

    def leave(x: Tensor) -> Tensor:
        return clips.as_output(last.unbiased(last.pad(as_clip(x), activation)), last.bias)

    clip = as_clip(hidden_states)
    x = model.mid_block(clips.hand_on(call, first(first.pad(clip), clip.repeat_interleave(model.repeat, 4))))
    if in_bands:
        links = [*_links(call, model.up_blocks), Link(leave, len(last.weight), reach=1)]
        return chains.stream(links, x, call.slice_elements)
    for block in model.up_blocks:
        x = block(x)
    return leave(x)


def _links(call: Call, levels: Any) -> Iterator[Link]:
    """The middle block is none of them: it attends over whole frames, at the latents' size."""
    for level in levels:
        clips.require_classes(
            call, (level, (source.HunyuanVideo15DownBlock3D, source.HunyuanVideo15UpBlock3D))
        )
        for block in level.resnets:
            clips.require_classes(call, (block, source.HunyuanVideo15ResnetBlock))
            yield Link(chains.checked(call, block), block.conv1.conv.out_channels, reach=2)
        grows = type(level) is source.HunyuanVideo15UpBlock3D
        cls = source.HunyuanVideo15Upsample if grows else source.HunyuanVideo15Downsample
        for block in (level.upsamplers if grows else level.downsamplers) or ():
            clips.require_classes(call, (block, cls))
            work, channels = chains.checked(call, block), block.conv.conv.out_channels
            yield (
                Link(work, channels, reach=1, growth=2)
                if grows
                else Link(work, channels, reach=2, growth=HALF)
            )


def _example(name: str, channels: int, **settings: Any) -> Example:
    """One clip, since diffusers' attention takes no more."""
    return Example({"in_channels": channels} | settings, {name: Noise((1, channels, 3, 4, 6))})


def _resnet_example(block: Any) -> Example:
    conv = block.conv1.conv
    return _example("hidden_states", conv.in_channels, out_channels=conv.out_channels)


def _upsample_example(block: Any) -> Example:
    """With few channels, as the downsampler's: its kernels are the resnets', and its weights are huge."""
    return _example("x", 32, out_channels=16, add_temporal_upsample=block.add_temporal_upsample)


def _downsample_example(block: Any) -> Example:
    return _example("x", 16, out_channels=32, add_temporal_downsample=block.add_temporal_downsample)


def _half_example(model: Any) -> Example:
    ratios = {"spatial_compression_ratio": 1, "temporal_compression_ratio": 1}
    return _example(
        "hidden_states", 16, out_channels=16, block_out_channels=(32,), layers_per_block=0, **ratios
    )


def _levels_example(model: Any) -> Example:
    settings = {"spatial_compression_ratio": 2, "temporal_compression_ratio": 2, "layers_per_block": 1}
    return _example("hidden_states", 16, out_channels=16, block_out_channels=(16, 16), **settings)


VAE = causal_vae(
    rewrites={
        source.HunyuanVideo15ResnetBlock: Rewrite(_resnet, _resnet_example),
        source.HunyuanVideo15AttnBlock: Rewrite(_attention, lambda block: _example("x", block.in_channels)),
        source.HunyuanVideo15Upsample: Rewrite(_upsample, _upsample_example),
        source.HunyuanVideo15Downsample: Rewrite(_downsample, _downsample_example),
        source.HunyuanVideo15Encoder3D: Rewrite(_encoder, _half_example, calls_blocks=True),
        source.HunyuanVideo15Decoder3D: Rewrite(_decoder, _half_example, calls_blocks=True),
    },
    oom_rewrites={
        "encoder": Rewrite(partial(_encoder, in_bands=True), _levels_example),
        "decoder": Rewrite(partial(_decoder, in_bands=True), _levels_example),
    },
    fps=lambda config: 24,
)
