"""Tiny VAEs with seeded random weights."""

import diffusers
import torch
from seeding import seeded, vary_gammas

GROUPED = {
    "block_out_channels": (4, 8, 8, 8),
    "latent_channels": 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
VAES = {
    "cogvideox": (diffusers.AutoencoderKLCogVideoX, GROUPED),
    "magvit": (diffusers.AutoencoderKLMagvit, GROUPED),
    "wan": (diffusers.AutoencoderKLWan, WAN),
    "wan-2.2": (
        diffusers.AutoencoderKLWan,
        WAN | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
    ),
}
FLAT = GROUPED | {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
IMAGE_VAES = {
    "sd": (diffusers.AutoencoderKL, FLAT),
    "flux": (diffusers.AutoencoderKL, FLAT | {"use_quant_conv": False, "use_post_quant_conv": False}),
    "flux2": (diffusers.AutoencoderKLFlux2, FLAT),
    "qwen-image": (diffusers.AutoencoderKLQwenImage, WAN),
}


def build_vae(name, dtype=torch.float32, **changes):
    cls, settings = (VAES | IMAGE_VAES)[name]
    return torch.nn.Module.to(vary_gammas(seeded(cls, **settings | changes)), dtype)
