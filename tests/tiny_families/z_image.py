import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width):
    """The model pads prompts to multiples of 32, so every second one is long enough to need a mask."""
    return {
        "x": list(noise(batch, 4, 1, height // 2 * 2, width // 2 * 2)),
        "t": torch.full((batch,), 0.5),
        "cap_feats": [noise(7 + sample + 32 * (sample % 2), 24) for sample in range(batch)],
    }


def omni_inputs(batch, height, width):
    """A reference image with its SigLIP features comes before each sample's latents."""
    plain = inputs(batch, height, width)
    return plain | {
        "x": [[noise(4, 1, 4, 6), latents] for latents in plain["x"]],
        "cap_feats": [[noise(3, 24), prompt] for prompt in plain["cap_feats"]],
        "siglip_feats": [[noise(2, 2, 12), None]] * batch,
        "image_noise_mask": [[0, 1]] * batch,
    }


SETTINGS = {
    "in_channels": 4,
    "dim": 48,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "n_heads": 3,
    "n_kv_heads": 3,
    "cap_feat_dim": 24,
    "axes_dims": [4, 6, 6],
    "axes_lens": [128, 32, 32],
}
CASES = {
    # With the usual eps, the norm of each update would hide a test's scaling of a layer's output.
    "z-image": Case(diffusers.ZImageTransformer2DModel, SETTINGS | {"norm_eps": 0.1}, inputs),
    "z-image-omni": Case(
        diffusers.ZImageTransformer2DModel,
        SETTINGS | {"siglip_feat_dim": 12, "qk_norm": False},
        omni_inputs,
        oldest="0.37",
    ),
}
