"""`AutoencoderKLWan`, 2.1 and 2.2, and `AutoencoderKLQwenImage`, which is 2.1 under other names.

Their norms span one position, so their chunks add up to one causal pass.
"""

from dataclasses import replace
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_qwenimage as qwen
from diffusers.models.autoencoders import autoencoder_kl_wan as source
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from surestep.blocks.call import NotUnderstoodError
from surestep.recompute.family import Family, as_clip, from_clip, layer_of
from surestep.recompute.layer import Layer
from surestep.recompute.offload import make_room
from surestep.recompute.prologues import PadEnds, PixelNorm, Upsample
from surestep.recompute.stages import convolve, residual_block

_CHUNK = 4


def _causal(conv: Any, norm: Any = None) -> Layer:
    columns, _, rows, _, frames, _ = conv._padding
    layer = replace(layer_of(conv, lead="zeros" if frames else "nothing"), padding=(rows, columns))
    return layer if norm is None else replace(layer, prologue=PixelNorm()).given(gamma=norm.gamma.flatten())


def _resample(x: Tensor, module: Any) -> Tensor:
    """The first frame goes past the convolutions over frames."""
    if module.mode == "upsample3d" and x.shape[1] > 1:
        first, rest = x.split([1, x.shape[1] - 1], 1)
        pairs, _ = convolve(rest, _causal(module.time_conv))
        make_room(2 * pairs.nbytes)
        x = torch.cat([first, pairs.unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2)], 1)
    x, _ = convolve(
        x, layer_of(module.resample[1], Upsample() if module.mode.startswith("up") else PadEnds())
    )
    if module.mode == "downsample3d" and x.shape[1] > 1:
        x = torch.cat([x[:, :1], convolve(x, _causal(module.time_conv))[0]], 1)
    return x


def _run(x: Tensor, *modules: Any) -> Tensor:
    for module in modules:
        if isinstance(module, source.WanResidualBlock | qwen.QwenImageResidualBlock):
            shortcut = _causal(module.conv_shortcut) if module.in_dim != module.out_dim else None
            first, second = _causal(module.conv1, module.norm1), _causal(module.conv2, module.norm2)
            x = residual_block(x, first, second, shortcut)[0]
        elif isinstance(module, source.WanResample | qwen.QwenImageResample):
            x = _resample(x, module)
        elif isinstance(module, source.WanAttentionBlock | qwen.QwenImageAttentionBlock):
            x = as_clip(module(from_clip(x)))
        elif isinstance(module, source.WanMidBlock | qwen.QwenImageMidBlock):
            pairs = zip(module.attentions, module.resnets[1:], strict=True)
            x = _run(x, module.resnets[0], *(block for pair in pairs for block in pair))
        elif isinstance(module, source.WanUpBlock | qwen.QwenImageUpBlock):
            x = _run(x, *module.resnets, *module.upsamplers or ())
        elif isinstance(module, source.WanResidualDownBlock):
            x = _run(x, *module.resnets, module.downsampler) + as_clip(module.avg_shortcut(from_clip(x)))
        elif isinstance(module, source.WanResidualUpBlock):
            start, x = x, _run(x, *module.resnets, module.upsampler)
            if module.avg_shortcut is not None:
                x = x + as_clip(module.avg_shortcut(from_clip(start), first_chunk=True))
        elif module is not None:
            raise NotUnderstoodError(f"has a {type(module).__name__} among its blocks")
    return x


def _through(half: Any, sample: Tensor, *blocks: Any) -> Tensor:
    x = _run(convolve(as_clip(sample), _causal(half.conv_in))[0], *blocks)
    return from_clip(convolve(x, _causal(half.conv_out, half.norm_out))[0]).contiguous()


def _patch_size(vae: Any) -> int:
    return vae.config.get("patch_size") or 1


def _encode(vae: Any, x: Tensor) -> Tensor:
    x = x[:, :, : 1 + (x.shape[2] - 1) // _CHUNK * _CHUNK]  # As diffusers drops an unfinished chunk.
    x = source.patchify(x, _patch_size(vae))
    return vae.quant_conv(_through(vae.encoder, x, *vae.encoder.down_blocks, vae.encoder.mid_block))


def _decode(vae: Any, z: Tensor) -> Tensor:
    """Not clamped: beyond the clamp there would be no gradient to learn from."""
    x = _through(vae.decoder, vae.post_quant_conv(z), vae.decoder.mid_block, *vae.decoder.up_blocks)
    return source.unpatchify(x, _patch_size(vae))


def _encode_method(vae: Any, x: Tensor) -> Tensor:
    if vae.use_tiling:
        raise NotUnderstoodError("has tiling enabled; call disable_tiling()")
    return _encode(vae, x)


def _decode_method(vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    if vae.use_tiling:
        raise NotUnderstoodError("has tiling enabled; call disable_tiling()")
    sample = _decode(vae, z).clamp(-1, 1)
    return DecoderOutput(sample=sample) if return_dict else (sample,)


_TINY = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
FAMILY = Family(
    encode=_encode,
    decode=_decode,
    methods={"_encode": _encode_method, "_decode": _decode_method},
    classes=frozenset(
        {
            *(source.WanEncoder3d, source.WanDecoder3d, source.WanCausalConv3d, source.WanRMS_norm),
            *(source.WanResidualBlock, source.WanAttentionBlock, source.WanResample, source.WanUpsample),
            *(source.WanMidBlock, source.WanUpBlock, source.WanResidualDownBlock, source.WanResidualUpBlock),
            *(source.AvgDown3D, source.DupUp3D),
        }
    ),
    frame_step=lambda vae: _CHUNK,
    size_step=lambda vae: 2 ** (len(vae.config.dim_mult) - 1) * _patch_size(vae),
    last_weight="decoder.conv_out.weight",
    norm=PixelNorm,
    examples=(_TINY, _TINY | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}),
)
QWEN_IMAGE = FAMILY._replace(
    classes=frozenset(
        {
            *(qwen.QwenImageEncoder3d, qwen.QwenImageDecoder3d, qwen.QwenImageCausalConv3d),
            *(qwen.QwenImageRMS_norm, qwen.QwenImageResidualBlock, qwen.QwenImageAttentionBlock),
            *(qwen.QwenImageResample, qwen.QwenImageUpsample, qwen.QwenImageMidBlock, qwen.QwenImageUpBlock),
        }
    ),
    examples=(_TINY,),
    is_for_images=True,
)
