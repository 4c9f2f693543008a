"""A 2-D VAE in little memory: in bands and in place, so that a block holds only its input and output.

Norms use the statistics of the whole image, so there are no seams. The price is that each residual block's
first convolution runs twice, once only to be measured.
"""

from typing import Any

import torch.nn.functional as F
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import SpatioTemporalResBlock
from diffusers.models.unets.unet_2d_blocks import DownEncoderBlock2D, UpDecoderBlock2D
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


def _encode(call: Call, encoder: Any, sample: Tensor) -> Tensor:
    if not _is_usual_encoder(call, encoder):
        return type(encoder).forward(encoder, sample)
    elements, conv = call.slice_elements, encoder.conv_in
    first = Stage(lambda band, _: layers.conv(call, conv, band.values), conv.out_channels, reach=1)
    x = bands.apply(first, FeatureMap(sample.permute(0, 2, 3, 1)), elements, overwrite=False)
    for block in encoder.down_blocks:
        for inner in block.resnets:
            x = _resnet(call, inner, x)
        for downsampler in block.downsamplers or ():
            with call.source.acquire(downsampler):
                x = bands.apply(_downsampling(call, downsampler.conv), x, elements)
    return encoder.conv_out(encoder.conv_act(encoder.conv_norm_out(encoder.mid_block(call.hand_on(x)))))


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
            x = _resnet(call, inner, x, image_only_indicator)
        for upsampler in block.upsamplers or ():
            with call.source.acquire(upsampler):
                x = bands.apply(_upsampling(call, upsampler.conv), x, elements)

    def to_colours(band: FeatureMap, rows: slice) -> FeatureMap:
        hidden = layers.group_norm(call, decoder.conv_norm_out, band, decoder.conv_act)
        return layers.conv(call, decoder.conv_out, hidden)

    x = bands.apply(Stage(to_colours, decoder.conv_out.out_channels, reach=1), x, elements)
    return x.values.permute(0, 3, 1, 2)


def _resnet(call: Call, block: Any, x: FeatureMap, image_only_indicator: Any = None) -> FeatureMap:
    with call.source.acquire(block):
        if type(block) is not SpatioTemporalResBlock:
            return bands.apply(_over_image(call, block, x), x, call.slice_elements)
        x = _resnet(call, block.spatial_res_block, x)
        return bands.apply(_over_frames(call, block, x, image_only_indicator), x, call.slice_elements)


def _over_image(call: Call, block: Any, x: FeatureMap) -> Stage:
    first = Stage(lambda band, _: resnet.start_image(call, block, band)[0], block.conv1.out_channels, reach=1)
    moments = bands.measure(first, x, call.slice_elements)
    return Stage(
        lambda band, _: resnet.over_image(call, block, band, inner_moments=moments),
        block.conv2.out_channels,
        2,
    )


def _over_frames(call: Call, block: Any, x: FeatureMap, image_only_indicator: Tensor) -> Stage:
    channels, frames = x.values.shape[3], image_only_indicator.shape[-1]
    first = Stage(lambda band, _: resnet.start_frames(call, block, band, frames), channels, reach=0)
    moments = bands.measure(first, x, call.slice_elements)
    return Stage(
        lambda band, _: resnet.over_frames(call, block, band, None, image_only_indicator, moments),
        channels,
        0,
    )


def _upsampling(call: Call, conv: Any) -> Stage:
    weights = call.weight_and_bias(conv)
    return Stage(lambda band, _: ops.upsample_conv(band.values, *weights), conv.out_channels, 1, growth=2)


def _downsampling(call: Call, conv: Any) -> Stage:
    def halve(band: FeatureMap, rows: slice) -> FeatureMap:
        return layers.conv(call, conv, F.pad(band.values, (0, 0, 0, 1, 0, 1)))

    return Stage(halve, conv.out_channels, reach=2, growth=bands.HALF)


def _is_usual_encoder(call: Call, encoder: Any) -> bool:
    """As `_is_usual`."""
    if any(type(block) is not DownEncoderBlock2D for block in encoder.down_blocks):
        return False
    downsamplers = (down for block in encoder.down_blocks for down in block.downsamplers or ())
    return (
        layers.conv_weights(call, encoder.conv_in, size=3) is not None
        and all(_is_usual_resnet(call, inner) for block in encoder.down_blocks for inner in block.resnets)
        and all(
            type(down) is Downsample2D
            and (down.norm, down.use_conv, down.padding) == (None, True, 0)
            and layers.halves_images(call, down.conv)
            for down in downsamplers
        )
    )


def _is_usual(call: Call, decoder: Any) -> bool:
    """Any layer that we do not run ourselves would take a band for the whole image."""
    if any(type(block) not in (UpDecoderBlock2D, UpBlockTemporalDecoder) for block in decoder.up_blocks):
        return False
    upsamplers = (up for block in decoder.up_blocks for up in block.upsamplers or ())
    return (
        _are_usual(call, decoder.conv_norm_out, decoder.conv_act, decoder.conv_out)
        and all(_is_usual_resnet(call, inner) for block in decoder.up_blocks for inner in block.resnets)
        and all(
            type(up) is Upsample2D
            and resampling.interpolates_and_convolves(up)
            and up.name == "conv"
            and layers.conv_weights(call, up.conv, size=3)
            for up in upsamplers
        )
    )


def _is_usual_resnet(call: Call, block: Any) -> bool:
    if not resnet.is_usual(call, block, None):
        return False
    block = resnet.spatial_part(block)
    if block.conv_shortcut is not None and not layers.pointwise_weights(call, block.conv_shortcut):
        return False
    pairs = (block.norm1, block.conv1), (block.norm2, block.conv2)
    return all(_are_usual(call, norm, block.nonlinearity, conv) for norm, conv in pairs)


def _are_usual(call: Call, norm: Any, activation: Any, conv: Any) -> bool:
    is_plain = layers.affine_weights(call, norm, nn.GroupNorm) and layers.conv_weights(call, conv, size=3)
    return bool(is_plain) and call.owns(activation, nn.SiLU)


def _example(half: Any) -> Example:
    settings: dict[str, Any] = {"in_channels": 4, "block_out_channels": (32, 64), "layers_per_block": 1}
    inputs: dict[str, Any] = {"sample": Noise((4, 4, 5, 6))}
    if type(half) is Encoder:
        return Example(settings | {"down_block_types": ("DownEncoderBlock2D",) * 2}, inputs)
    if type(half) is Decoder:
        return Example(settings | {"up_block_types": ("UpDecoderBlock2D",) * 2}, inputs)
    return Example(settings, inputs | {"image_only_indicator": [[0, 0], [0, 0]], "num_frames": 2})


ENCODER_IN_BANDS = Rewrite(_encode, _example)
DECODER_IN_BANDS = Rewrite(_decode, _example)
VIDEO_DECODER_IN_BANDS = Rewrite(_decode_video, _example)
