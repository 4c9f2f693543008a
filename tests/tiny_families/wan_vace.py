import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width):
    size = 2, height // 2 * 2, width // 2 * 2
    return {
        "hidden_states": noise(batch, 4, *size),
        "encoder_hidden_states": noise(batch, 7, 24),
        "timestep": torch.full((batch,), 500),
        "control_hidden_states": noise(batch, 6, *size),
        "control_hidden_states_scale": torch.tensor([1.0, 0.5, 0.75]),
    }


SETTINGS = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 3,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 24,
    "ffn_dim": 32,
    "vace_layers": [0, 1, 2],
    "vace_in_channels": 6,
}
CASES = {"wan-vace": Case(diffusers.WanVACETransformer3DModel, SETTINGS, inputs)}
