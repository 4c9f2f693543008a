"""`AutoencoderKLMagvit`. Its norms span one frame, so its chunks add up to one causal pass over the clip."""

from typing import Any

from diffusers.models.autoencoders import autoencoder_kl_magvit as source
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from surestep.blocks.call import NotUnderstoodError
from surestep.recompute.family import Family, as_clip, double_frames, from_clip, layer_of
from surestep.recompute.layer import Layer
from surestep.recompute.prologues import FrameNorm, PadEnds, Prologue, Upsample
from surestep.recompute.stages import convolve, residual_block


def _causal(conv: Any, prologue: Prologue | None = None) -> Layer:
    return layer_of(conv, prologue, "first frame")


def _normed(owner: Any, norm: Any, conv: Any) -> Layer:
    if not owner.spatial_group_norm:
        raise NotUnderstoodError("has spatial_group_norm=False")
    return _causal(conv, FrameNorm(norm.num_groups, norm.eps)).given(gamma=norm.weight, beta=norm.bias)


def _resnets(x: Tensor, block: Any) -> Tensor:
    for resnet in block.convs:
        first, second = (
            _normed(resnet, resnet.norm1, resnet.conv1),
            _normed(resnet, resnet.norm2, resnet.conv2),
        )
        shortcut = layer_of(resnet.shortcut) if hasattr(resnet.shortcut, "weight") else None
        x = residual_block(x, first, second, shortcut)[0]
        if resnet.output_scale_factor != 1:
            x = x / resnet.output_scale_factor
    return x


def _finish(x: Tensor, half: Any) -> Tensor:
    return from_clip(convolve(x, _normed(half, half.conv_norm_out, half.conv_out))[0]).contiguous()


def _encode(vae: Any, sample: Tensor) -> Tensor:
    x, _ = convolve(as_clip(sample), _causal(vae.encoder.conv_in))
    for block in vae.encoder.down_blocks:
        x = _resnets(x, block)
        if block.downsampler is not None:
            x, _ = convolve(x, _causal(block.downsampler.conv, PadEnds()))
    return vae.quant_conv(_finish(_resnets(x, vae.encoder.mid_block), vae.encoder))


def _decode(vae: Any, z: Tensor) -> Tensor:
    x, _ = convolve(as_clip(vae.post_quant_conv(z)), _causal(vae.decoder.conv_in))
    x = _resnets(x, vae.decoder.mid_block)
    for block in vae.decoder.up_blocks:
        x = _resnets(x, block)
        if block.upsampler is not None:
            x, _ = convolve(x, _causal(block.upsampler.conv, Upsample()))
            if block.upsampler.temporal_upsample:
                x = double_frames(x, but_the_first=True)
    return _finish(x, vae.decoder)


def _frame_step(vae: Any) -> int:
    return 2 ** sum(block.temporal_downsample_factor == 2 for block in vae.encoder.down_blocks)


def _require_one_pass(vae: Any) -> None:
    if vae.use_tiling:
        raise NotUnderstoodError("has tiling enabled; call disable_tiling()")
    if any(getattr(module, "prev_features", None) is not None for module in vae.modules()):
        raise NotUnderstoodError("has cached frames from an earlier call")


def _encode_method(vae: Any, x: Tensor, return_dict: bool = True) -> Tensor:
    _require_one_pass(vae)
    step, chunk = _frame_step(vae), vae.num_sample_frames_batch_size
    if (x.shape[2] - 1) % step or chunk % step:
        raise NotUnderstoodError(
            f"needs 1 + a multiple of {step} frames, in chunks of a multiple of {step}, "
            f"got {x.shape[2]} frames in chunks of {chunk}"
        )
    return _encode(vae, x)


def _decode_method(vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    _require_one_pass(vae)
    return DecoderOutput(sample=_decode(vae, z)) if return_dict else (_decode(vae, z),)


FAMILY = Family(
    encode=_encode,
    decode=_decode,
    methods={"_encode": _encode_method, "_decode": _decode_method},
    classes=frozenset(
        {
            *(source.EasyAnimateEncoder, source.EasyAnimateDecoder, source.EasyAnimateCausalConv3d),
            *(
                source.EasyAnimateResidualBlock3D,
                source.EasyAnimateDownsampler3D,
                source.EasyAnimateUpsampler3D,
            ),
            *(source.EasyAnimateDownBlock3D, source.EasyAnimateMidBlock3d, source.EasyAnimateUpBlock3d),
        }
    ),
    frame_step=_frame_step,
    size_step=lambda vae: vae.spatial_compression_ratio,
    last_weight="decoder.conv_out.weight",
    norm=FrameNorm,
    examples=(
        {
            "block_out_channels": (4, 8, 8, 8),
            "latent_channels": 4,
            "layers_per_block": 1,
            "norm_num_groups": 2,
        },
    ),
)
