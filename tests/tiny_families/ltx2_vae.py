import diffusers
from seeding import noise
from tiny_case import Case

# As in the released model, the decoder looks ahead and reflects its edges, and the encoder does neither.
SETTINGS = {
    "latent_channels": 8,
    "block_out_channels": (16, 32, 32),
    "layers_per_block": (1, 1, 0, 1),
    "spatio_temporal_scaling": (True,) * 3,
    "downsample_type": ("spatial", "temporal", "spatiotemporal"),
    "decoder_block_out_channels": (16, 32),
    "decoder_layers_per_block": (1, 1, 1),
    "decoder_spatio_temporal_scaling": (True,) * 2,
    "decoder_inject_noise": (False,) * 3,
    "upsample_residual": (True,) * 2,
    "upsample_factor": (2, 2),
    "patch_size": 2,
    "decoder_causal": False,
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}
VAE = getattr(diffusers, "AutoencoderKLLTX2Video", None)
CASES = {
    "ltx2-vae-decode": Case(
        VAE, SETTINGS, lambda b, h, w: {"z": noise(b, 8, 2, h // 2, w // 2)}, "decode", "0.37"
    ),
    "ltx2-vae-encode": Case(
        VAE, SETTINGS, lambda b, h, w: {"x": noise(b, 3, 5, h // 2 * 8, w // 2 * 8)}, "encode", "0.37"
    ),
}
