"""LTX-2's video VAE. ComfyUI's model normalizes the latents and adds noise, as diffusers' pipeline does."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .base import Family, Footprint, UnsupportedError, Weights, count, renamed


class Ltx2(Family):
    title = "LTX-2"
    marker = "encoder.down_blocks.1.conv.conv.weight", 5
    encoding, decoding, compression = Footprint(65, 20, 43), Footprint(65, 30, 35), (8, 32)

    def __init__(self, core: Any, weights: Weights) -> None:
        from diffusers import AutoencoderKLLTX2Video

        super().__init__(core, weights)
        self._is_noisy = "decoder.scale_shift_table" in weights
        self._timestep = getattr(core, "decode_timestep", 0.05)
        self._noise = getattr(core, "decode_noise_scale", 0.025)
        down = [f"encoder.down_blocks.{level}" for level in range(4)] + ["encoder.mid_block"]
        up = [f"decoder.up_blocks.{level}" for level in (2, 1, 0)] + ["decoder.mid_block"]
        narrowing = [len(weights[f"{level}.resnets.0.conv1.conv.bias"]) for level in up]
        self.vae = AutoencoderKLLTX2Video(
            latent_channels=len(weights["latents_mean"]),
            block_out_channels=[len(weights[f"{level}.resnets.0.conv1.conv.bias"]) for level in down[1:]],
            layers_per_block=[count(weights, f"{level}.resnets") for level in down],
            decoder_block_out_channels=narrowing[1:],
            decoder_layers_per_block=[count(weights, f"{level}.resnets") for level in up],
            upsample_factor=[wide // narrow for narrow, wide in pairwise(narrowing)],
            timestep_conditioning=self._is_noisy,
            decoder_causal=core.decoder.causal,
            encoder_spatial_padding_mode=core.encoder.conv_in.conv.padding_mode,
            decoder_spatial_padding_mode=core.decoder.conv_in.conv.padding_mode,
        )

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        from diffusers.loaders.single_file_utils import convert_ltx2_vae_to_diffusers

        return renamed(convert_ltx2_vae_to_diffusers(weights), [(r"^decoder\.last_", "decoder.")])

    def encode(self, x: Tensor) -> Tensor:
        if x.shape[2] % 8 != 1:  # Some releases of ComfyUI refuse these, and others cut them.
            raise UnsupportedError(f"the clip has {x.shape[2]} frames, and not a multiple of 8 plus one")
        mean, deviation = self._statistics()
        return (self.vae.encode(x).latent_dist.mode() - mean) / deviation

    def decode(self, z: Tensor) -> Tensor:
        (mean, deviation), timestep = self._statistics(), None
        if self._is_noisy:
            z, timestep = z.lerp(torch.randn_like(z), self._noise), z.new_full((len(z),), self._timestep)
        return self.vae.decode(z * deviation + mean, timestep).sample

    def _statistics(self) -> tuple[Tensor, Tensor]:
        return self.vae.latents_mean.view(-1, 1, 1, 1), self.vae.latents_std.view(-1, 1, 1, 1)
