import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width):
    """Each prompt has its own padding, and the first has no glyphs."""
    return {
        "hidden_states": noise(batch, 9, 2, height, width),
        "encoder_hidden_states": noise(batch, 7, 24),
        "timestep": torch.full((batch,), 500.0),
        "encoder_attention_mask": torch.ones(batch, 7).tril(2),
        "encoder_hidden_states_2": noise(batch, 4, 12),
        "encoder_attention_mask_2": torch.ones(batch, 4).tril(-1),
        "image_embeds": noise(batch, 3, 8),
    }


SETTINGS = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "in_channels": 9,
    "out_channels": 4,
    "text_embed_dim": 24,
    "text_embed_2_dim": 12,
    "image_embed_dim": 8,
    "rope_axes_dim": (4, 6, 6),
}
CASES = {"hunyuan-video-1.5": Case(diffusers.HunyuanVideo15Transformer3DModel, SETTINGS, inputs)}
