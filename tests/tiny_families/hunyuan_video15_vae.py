import diffusers
from seeding import noise
from tiny_case import Case

SETTINGS = {
    "latent_channels": 4,
    "block_out_channels": (8, 16, 16),
    "layers_per_block": 1,
    "spatial_compression_ratio": 4,
    "temporal_compression_ratio": 2,
}
VAE = diffusers.AutoencoderKLHunyuanVideo15
# diffusers' attention takes one clip at a time, so the batch size sets the length instead.
CASES = {
    "hunyuan-video15-vae-decode": Case(
        VAE, SETTINGS, lambda b, h, w: {"z": noise(1, 4, b + 1, h // 2, w // 2)}, "decode"
    ),
    "hunyuan-video15-vae-encode": Case(
        VAE, SETTINGS, lambda b, h, w: {"x": noise(1, 3, 2 * b + 1, h // 2 * 4, w // 2 * 4)}, "encode"
    ),
}
