import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width):
    def ids(*lengths):
        return torch.cartesian_prod(*map(torch.arange, lengths)).expand(batch, -1, -1)

    return {
        "hidden_states": noise(batch, height * width, 16),
        "encoder_hidden_states": noise(batch, 7, 24),
        "timestep": torch.full((batch,), 0.5),
        "img_ids": ids(1, height, width, 1),
        "txt_ids": ids(1, 1, 1, 7),
        "guidance": torch.full((batch,), 4.0),
    }


SETTINGS = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "in_channels": 16,
    "joint_attention_dim": 24,
    "timestep_guidance_channels": 16,
    "axes_dims_rope": (4, 4, 4, 4),
}
CASES = {
    "flux2": Case(diffusers.Flux2Transformer2DModel, SETTINGS, inputs),
    # With this ratio, the single block's projection is no whole number of rows of queries.
    "flux2-klein": Case(
        diffusers.Flux2Transformer2DModel,
        SETTINGS | {"guidance_embeds": False, "mlp_ratio": 2.25},
        lambda *size: inputs(*size) | {"guidance": None},
        oldest="0.37",
    ),
}
