import diffusers
import torch
from seeding import noise
from tiny_case import Case


def flux_inputs(batch, height, width):
    return {
        "hidden_states": noise(batch, height * width, 16),
        "controlnet_cond": noise(batch, height * width, 16, seed=1),
        "controlnet_mode": torch.arange(batch)[:, None] % 3,
        "conditioning_scale": 0.7,
        "encoder_hidden_states": noise(batch, 7, 24),
        "pooled_projections": noise(batch, 12),
        "timestep": torch.full((batch,), 0.5),
        "guidance": torch.full((batch,), 4.0),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, height, width))).float(),
        "txt_ids": torch.zeros(7, 3),
    }


def xlabs_inputs(batch, height, width):
    """Its condition is an image, not latents."""
    image = noise(batch, 3, 8 * height, 8 * width)
    changes = {"controlnet_cond": image, "controlnet_mode": None}
    return flux_inputs(batch, height, width) | changes


def sd3_inputs(batch, height, width):
    shape = batch, 4, height // 2 * 2, width // 2 * 2
    return {
        "hidden_states": noise(*shape),
        "controlnet_cond": noise(*shape, seed=1),
        "conditioning_scale": 0.7,
        "encoder_hidden_states": noise(batch, 7, 24),
        "pooled_projections": noise(batch, 12),
        "timestep": torch.full((batch,), 500),
    }


HEADS = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2}
HEADS |= {"joint_attention_dim": 24, "pooled_projection_dim": 12}
FLUX = HEADS | {"in_channels": 16, "axes_dims_rope": (4, 6, 6), "guidance_embeds": True}
SD3 = HEADS | {"in_channels": 4, "caption_projection_dim": 48, "pos_embed_max_size": 8}
CASES = {
    "flux-controlnet": Case(
        diffusers.FluxControlNetModel, FLUX | {"num_single_layers": 1, "num_mode": 3}, flux_inputs
    ),
    "flux-controlnet-xlabs": Case(
        diffusers.FluxControlNetModel,
        FLUX | {"num_single_layers": 0, "conditioning_embedding_channels": 16},
        xlabs_inputs,
    ),
    "sd3-controlnet": Case(diffusers.SD3ControlNetModel, SD3, sd3_inputs),
    "sd3.5-controlnet": Case(
        diffusers.SD3ControlNetModel,
        SD3 | {"joint_attention_dim": None},
        lambda *size: sd3_inputs(*size) | {"encoder_hidden_states": None},
    ),
}
