"""`AutoencoderKL` and `AutoencoderKLFlux2`. An image is a clip of one frame."""

from typing import Any

from diffusers.models.attention_processor import Attention
from diffusers.models.autoencoders.vae import Decoder, DecoderOutput, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import DownEncoderBlock2D, UNetMidBlock2D, UpDecoderBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from surestep.blocks.call import NotUnderstoodError
from surestep.recompute.family import Family, as_clip, clip_normed, from_clip, layer_of, through
from surestep.recompute.prologues import ClipNorm, PadEnds, Upsample
from surestep.recompute.stages import convolve, residual_block


def _as_clip(images: Tensor) -> Tensor:
    return as_clip(images[:, :, None])


def _as_images(clip: Tensor) -> Tensor:
    return from_clip(clip).squeeze(2)


def _resnets(x: Tensor, resnets: Any) -> Tensor:
    for resnet in resnets:
        first, second = (
            clip_normed(layer_of(resnet.conv1), resnet.norm1),
            clip_normed(layer_of(resnet.conv2), resnet.norm2),
        )
        shortcut = None if resnet.conv_shortcut is None else layer_of(resnet.conv_shortcut)
        x = residual_block(x, first, second, shortcut)[0]
    return x


def _middle(x: Tensor, block: Any) -> Tensor:
    x = _resnets(x, block.resnets[:1])
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        if attention is not None:
            x = _as_clip(attention(_as_images(x).contiguous())).contiguous()
        x = _resnets(x, [resnet])
    return x


def _finish(x: Tensor, half: Any) -> Tensor:
    return _as_images(convolve(x, clip_normed(layer_of(half.conv_out), half.conv_norm_out))[0]).contiguous()


def _encode(vae: Any, images: Tensor) -> Tensor:
    x, _ = convolve(_as_clip(images), layer_of(vae.encoder.conv_in))
    for block in vae.encoder.down_blocks:
        x = _resnets(x, block.resnets)
        for down in block.downsamplers or ():
            x, _ = convolve(x, layer_of(down.conv, PadEnds()))
    return through(vae.quant_conv, _finish(_middle(x, vae.encoder.mid_block), vae.encoder))


def _decode(vae: Any, z: Tensor) -> Tensor:
    x, _ = convolve(_as_clip(through(vae.post_quant_conv, z)), layer_of(vae.decoder.conv_in))
    x = _middle(x, vae.decoder.mid_block)
    for block in vae.decoder.up_blocks:
        x = _resnets(x, block.resnets)
        for up in block.upsamplers or ():
            x, _ = convolve(x, layer_of(up.conv, Upsample()))
    return _finish(x, vae.decoder)


def _require_untiled(vae: Any) -> None:
    if vae.use_tiling:
        raise NotUnderstoodError("has tiling enabled; call disable_tiling()")


def _encode_method(vae: Any, x: Tensor) -> Tensor:
    _require_untiled(vae)
    return _encode(vae, x)


def _decode_method(vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    _require_untiled(vae)
    return DecoderOutput(sample=_decode(vae, z)) if return_dict else (_decode(vae, z),)


FAMILY = Family(
    encode=lambda vae, clips: _encode(vae, clips.squeeze(2))[:, :, None],
    decode=lambda vae, z: _decode(vae, z.squeeze(2))[:, :, None],
    methods={"_encode": _encode_method, "_decode": _decode_method},
    classes=frozenset(
        {
            *(Encoder, Decoder, DownEncoderBlock2D, UNetMidBlock2D, UpDecoderBlock2D, ResnetBlock2D),
            *(Downsample2D, Upsample2D, nn.BatchNorm2d),
        }
    ),
    frame_step=lambda vae: 1,
    size_step=lambda vae: 2 ** (len(vae.config.block_out_channels) - 1),
    last_weight="decoder.conv_out.weight",
    norm=ClipNorm,
    examples=(
        {
            "block_out_channels": (4, 8),
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
            "latent_channels": 4,
            "layers_per_block": 1,
            "norm_num_groups": 2,
        },
    ),
    is_for_images=True,
    called=(Attention,),
)
