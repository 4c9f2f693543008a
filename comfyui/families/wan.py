"""The VAEs of Wan 2.1 and 2.2. ComfyUI runs Qwen-Image's as Wan 2.1's."""

from typing import Any, ClassVar

from torch import Tensor

from .base import Family, Footprint, Weights, renamed

# diffusers clamps the output to ±1, where ComfyUI does so only after it has blended its tiles. So the last
# layer is scaled down by a power of two, which rounds nothing, and the output is scaled up again.
_HEADROOM = 16


class Wan21(Family):
    title = "Wan 2.1 or Qwen-Image"
    marker = "decoder.middle.0.residual.0.gamma", 4
    encoding, decoding, compression = Footprint(1050, 3000, 4), Footprint(1450, 4300, 6), (4, 8)
    settings: ClassVar[dict[str, Any]] = {}

    def __init__(self, core: Any, weights: Weights) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__(core, weights)
        self.vae = AutoencoderKLWan(
            base_dim=len(weights["encoder.conv_in.bias"]),
            decoder_base_dim=len(weights["decoder.norm_out.gamma"]),
            z_dim=len(weights["post_quant_conv.bias"]),
            in_channels=weights["encoder.conv_in.weight"].shape[1],
            out_channels=len(weights["decoder.conv_out.bias"]),
            **self.settings,
        )

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

        weights = convert_wan_vae_to_diffusers(weights)
        last = "decoder.conv_out.weight", "decoder.conv_out.bias"
        return weights | {name: weights[name] / _HEADROOM for name in last}

    def encode(self, x: Tensor) -> Tensor:
        return self.vae.encode(x).latent_dist.mode()

    def decode(self, z: Tensor) -> Tensor:
        return self.vae.decode(z).sample.mul_(_HEADROOM)

    def clear_cache(self) -> None:
        self.vae.clear_cache()


class Wan22(Wan21):
    title = "Wan 2.2"
    marker = "decoder.upsamples.0.upsamples.0.residual.0.gamma", 4
    encoding, decoding, compression = Footprint(370, 1500, 7), Footprint(1150, 3600, 9), (4, 16)
    settings: ClassVar[dict[str, Any]] = {"is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        """diffusers' converter does not know the nested levels, and passes their new names through."""
        return super().convert(renamed(weights, _LEVEL_NAMES))


_LEVEL_NAMES = (
    (r"(up|down)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r"\1_blocks.\2.\1sampler."),
    (r"(up|down)samples\.(\d+)\.\1samples\.", r"\1_blocks.\2.resnets."),
    (r"(resnets\.\d+)\.residual\.0", r"\1.norm1"),
    (r"(resnets\.\d+)\.residual\.2", r"\1.conv1"),
    (r"(resnets\.\d+)\.residual\.3", r"\1.norm2"),
    (r"(resnets\.\d+)\.residual\.6", r"\1.conv2"),
    (r"(resnets\.\d+)\.shortcut", r"\1.conv_shortcut"),
)
