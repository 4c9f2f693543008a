import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width):
    """Each prompt has its own padding, and the mask is of floats, as the pipeline's is."""
    mask = torch.ones(batch, 7 + height * width)
    mask[:, :7] = torch.ones(batch, 7).tril(2)
    return {
        "hidden_states": noise(batch, height * width, 8),
        "encoder_hidden_states": noise(batch, 7, 24),
        "timestep": torch.full((batch,), 0.5),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, height, width))).float(),
        "txt_ids": torch.zeros(7, 3),
        "attention_mask": mask,
    }


SETTINGS = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "in_channels": 8,
    "joint_attention_dim": 24,
    "axes_dims_rope": (4, 6, 6),
    "approximator_num_channels": 16,
    "approximator_hidden_dim": 32,
    "approximator_layers": 1,
}
CASES = {"chroma": Case(diffusers.ChromaTransformer2DModel, SETTINGS, inputs)}
