"""Stable Diffusion's VAE, and those that vary it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .base import Family, Footprint, UnsupportedError, Weights, count, renamed, widths


class StableDiffusion(Family):
    title = "SD, SDXL or FLUX.1"
    marker = "decoder.mid.attn_1.q.weight", 4
    encoding, decoding, compression = Footprint(520), Footprint(710), (1, 8)

    def __init__(self, core: Any, weights: Weights) -> None:
        from diffusers.models.autoencoders.vae import Encoder

        super().__init__(core, weights)
        # The halves are built apart: FLUX.1 has no convolutions between them, and their widths may differ.
        self.vae = nn.Module()
        channels = widths(weights, "encoder.down_blocks", "resnets.0.conv2.bias")
        self.vae.encoder = Encoder(
            in_channels=weights["encoder.conv_in.weight"].shape[1],
            out_channels=len(weights["encoder.conv_out.bias"]) // 2,
            down_block_types=("DownEncoderBlock2D",) * len(channels),
            block_out_channels=channels,
            layers_per_block=count(weights, "encoder.down_blocks.0.resnets"),
        )
        self.vae.decoder = self._decoder(weights)
        for name in ("quant_conv", "post_quant_conv"):
            weight = weights.get(f"{name}.weight")
            layer = nn.Identity() if weight is None else nn.Conv2d(weight.shape[1], len(weight), 1)
            self.vae.add_module(name, layer)

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

        levels = {f"{way}_block_types": range(count(weights, half)) for way, half in _LEVELS.items()}
        converted = convert_ldm_vae_checkpoint(weights, levels)
        if len(converted) != len(weights):  # It drops what it does not know.
            raise UnsupportedError(f"it has layers that the VAE of {cls.title} lacks")
        return converted

    def encode(self, x: Tensor) -> Tensor:
        return self.vae.quant_conv(self.vae.encoder(x)).chunk(2, 1)[0]

    def decode(self, z: Tensor) -> Tensor:
        return self.vae.decoder(self.vae.post_quant_conv(z))

    def _decoder(self, weights: Weights) -> Any:
        from diffusers.models.autoencoders.vae import Decoder

        settings = _decoder_settings(weights, "conv2.bias")
        return Decoder(up_block_types=("UpDecoderBlock2D",) * len(settings["block_out_channels"]), **settings)


class Flux2(StableDiffusion):
    """ComfyUI's model packs 2×2 patches of latents and normalizes them, which diffusers' pipeline does."""

    title = "FLUX.2"
    marker = "bn.running_mean", 1
    compression = (1, 16)

    def __init__(self, core: Any, weights: Weights) -> None:
        super().__init__(core, weights)
        self.vae.bn = nn.BatchNorm2d(len(weights["bn.running_mean"]), core.bn.eps, affine=False)

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        statistics = {name: weights.pop(name) for name in list(weights) if name.startswith("bn.")}
        return super().convert(weights) | statistics

    def encode(self, x: Tensor) -> Tensor:
        return self.vae.bn(F.pixel_unshuffle(super().encode(x), 2))

    def decode(self, z: Tensor) -> Tensor:
        mean, variance = self.vae.bn.running_mean[:, None, None], self.vae.bn.running_var[:, None, None]
        return super().decode(F.pixel_shuffle(z * (variance + self.vae.bn.eps).sqrt() + mean, 2))


class StableVideo(StableDiffusion):
    title = "SVD"
    marker = "decoder.mid.block_1.mix_factor", 1
    decoding, batch_is_clip = Footprint(900), True

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        last = {name: weights.pop(name) for name in list(weights) if ".time_mix_conv." in name}
        return renamed(super().convert(weights) | last, _TEMPORAL_NAMES)

    def decode(self, z: Tensor) -> Tensor:
        return self.vae.decoder(z, image_only_indicator=z.new_zeros(1, len(z)), num_frames=len(z))

    def _decoder(self, weights: Weights) -> Any:
        from diffusers.models.autoencoders.autoencoder_kl_temporal_decoder import TemporalDecoder

        return TemporalDecoder(**_decoder_settings(weights, "spatial_res_block.conv2.bias"))


_LEVELS = {"down": "encoder.down", "up": "decoder.up"}
_TEMPORAL_NAMES = (
    (r"^(decoder\..*resnets\.\d+)\.(?=norm|conv)", r"\1.spatial_res_block."),
    (r"time_stack\.in_layers\.0", "temporal_res_block.norm1"),
    (r"time_stack\.in_layers\.2", "temporal_res_block.conv1"),
    (r"time_stack\.out_layers\.0", "temporal_res_block.norm2"),
    (r"time_stack\.out_layers\.3", "temporal_res_block.conv2"),
    (r"mix_factor", "time_mixer.mix_factor"),
    (r"conv_out\.time_mix_conv", "time_conv_out"),
)


def _decoder_settings(weights: Weights, last_bias: str) -> dict[str, Any]:
    return {
        "in_channels": weights["decoder.conv_in.weight"].shape[1],
        "out_channels": len(weights["decoder.conv_out.bias"]),
        "block_out_channels": widths(weights, "decoder.up_blocks", f"resnets.0.{last_bias}")[::-1],
        "layers_per_block": count(weights, "decoder.up_blocks.0.resnets") - 1,
    }
