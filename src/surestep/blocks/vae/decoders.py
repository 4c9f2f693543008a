"""A VAE's decoder in little memory: in bands and in place, so that a block holds only its input and output.

Norms use the statistics of the whole image, so there are no seams. The price is that each residual block's
first convolution runs twice, once only to be measured.
"""

from functools import partial
from typing import Any

from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import SpatioTemporalResBlock
from diffusers.models.unets.unet_2d_blocks import UpDecoderBlock2D
from diffusers.models.unets.unet_3d_blocks import UpBlockTemporalDecoder
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, Example, Noise, Rewrite
from surestep.blocks.unet import resampling, resnet
from surestep.blocks.vae import bands
from surestep.blocks.vae.bands import Stage
from surestep.ops import FeatureMap


def _decode(call: Call, decoder: Any, sample: Tensor, latent_embeds: Tensor | None = None) -> Tensor:
    if latent_embeds is not None or not _is_usual(call, decoder):
        return type(decoder).forward(decoder, sample, latent_embeds)
    return _up_and_out(call, decoder, decoder.mid_block(decoder.conv_in(sample)), None)


def _decode_video(
    call: Call, decoder: Any, sample: Tensor, image_only_indicator: Tensor, num_frames: int = 1
) -> Tensor:
    if not _is_usual(call, decoder):
        return type(decoder).forward(decoder, sample, image_only_indicator, num_frames)
    x = decoder.mid_block(decoder.conv_in(sample), image_only_indicator)
    x = _up_and_out(call, decoder, x.to(next(decoder.up_blocks.parameters()).dtype), image_only_indicator)
    clips = x.contiguous().unflatten(0, (-1, num_frames)).transpose(1, 2)
    return decoder.time_conv_out(clips).transpose(1, 2).flatten(0, 1)


def _up_and_out(call: Call, decoder: Any, middle: Tensor, image_only_indicator: Any) -> Tensor:
    elements, values = call.slice_elements, call.feature_map(middle).values
    x = FeatureMap(values, ops.take_moments(values))
    for block in decoder.up_blocks:
        for inner in block.resnets:
            x = bands.apply(_over_image(call, resnet.spatial_part(inner), x), x, elements)
            if type(inner) is SpatioTemporalResBlock:
                x = bands.apply(_over_frames(call, inner, x, image_only_indicator), x, elements)
        for upsampler in block.upsamplers or ():
            x = bands.apply(_upsampling(call, upsampler.conv), x, elements)

    def to_colours(band: FeatureMap) -> FeatureMap:
        hidden = layers.group_norm(call, decoder.conv_norm_out, band, decoder.conv_act)
        return layers.conv(call, decoder.conv_out, hidden)

    x = bands.apply(Stage(to_colours, decoder.conv_out.out_channels, reach=1), x, elements)
    return x.values.permute(0, 3, 1, 2)


def _over_image(call: Call, block: Any, x: FeatureMap) -> Stage:
    first = Stage(lambda band: resnet.start_image(call, block, band)[0], block.conv1.out_channels, reach=1)
    moments = bands.measure(first, x, call.slice_elements)
    return Stage(partial(resnet.over_image, call, block, inner_moments=moments), block.conv2.out_channels, 2)


def _over_frames(call: Call, block: Any, x: FeatureMap, image_only_indicator: Tensor) -> Stage:
    channels, frames = x.values.shape[3], image_only_indicator.shape[-1]
    first = Stage(lambda band: resnet.start_frames(call, block, band, frames), channels, reach=0)
    moments = bands.measure(first, x, call.slice_elements)
    return Stage(
        lambda band: resnet.over_frames(call, block, band, None, image_only_indicator, moments), channels, 0
    )


def _upsampling(call: Call, conv: Any) -> Stage:
    weights = call.weight_and_bias(conv)
    return Stage(lambda band: ops.upsample_conv(band.values, *weights), conv.out_channels, 1, growth=2)


def _is_usual(call: Call, decoder: Any) -> bool:
    """Any layer that we do not run ourselves would take a band for the whole image."""
    if any(type(block) not in (UpDecoderBlock2D, UpBlockTemporalDecoder) for block in decoder.up_blocks):
        return False
    resnets = [inner for block in decoder.up_blocks for inner in block.resnets]
    upsamplers = [upsampler for block in decoder.up_blocks for upsampler in block.upsamplers or ()]
    if not all(resnet.is_usual(call, inner, None) for inner in resnets) or not all(
        type(up) is Upsample2D and resampling.interpolates_and_convolves(up) and up.name == "conv"
        for up in upsamplers
    ):
        return False
    norms, convs = [decoder.conv_norm_out], [decoder.conv_out, *(up.conv for up in upsamplers)]
    activations = [decoder.conv_act]
    for block in map(resnet.spatial_part, resnets):
        if block.conv_shortcut is not None and not layers.pointwise_weights(call, block.conv_shortcut):
            return False
        norms += [block.norm1, block.norm2]
        convs += [block.conv1, block.conv2]
        activations.append(block.nonlinearity)
    return (
        all(layers.affine_weights(call, norm, nn.GroupNorm) for norm in norms)
        and all(layers.conv_weights(call, conv, size=3) for conv in convs)
        and all(call.owns(activation, nn.SiLU) for activation in activations)
    )


def _example(decoder: Any) -> Example:
    settings: dict[str, Any] = {"in_channels": 4, "block_out_channels": (32, 64), "layers_per_block": 1}
    inputs: dict[str, Any] = {"sample": Noise((4, 4, 5, 6))}
    if type(decoder) is Decoder:
        return Example(settings | {"up_block_types": ("UpDecoderBlock2D",) * 2}, inputs)
    return Example(settings, inputs | {"image_only_indicator": [[0, 0], [0, 0]], "num_frames": 2})


IN_BANDS = Rewrite(_decode, _example)
VIDEO_IN_BANDS = Rewrite(_decode_video, _example)
