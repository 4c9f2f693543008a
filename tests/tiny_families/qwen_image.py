import diffusers
import torch
from seeding import noise
from tiny_case import Case

from surestep.utils.support import has_diffusers


def inputs(batch, height, width, references=()):
    """Each prompt has its own padding."""
    shapes = [(1, height, width), *references]
    lengths = {} if has_diffusers("0.37") else {"txt_seq_lens": [7] * batch}
    return {
        "hidden_states": noise(batch, sum(rows * columns for _, rows, columns in shapes), 16),
        "encoder_hidden_states": noise(batch, 7, 24),
        "encoder_hidden_states_mask": torch.ones(batch, 7, dtype=torch.int64).tril(2),
        "timestep": torch.full((batch,), 0.5),
        "img_shapes": [shapes] * batch,
    } | lengths


def edit_inputs(batch, height, width):
    return inputs(batch, height, width, [(1, 3, 2), (1, 2, 4)])


def controlnet_inputs(batch, height, width):
    control = {"controlnet_cond": noise(batch, height * width, 16, seed=1), "conditioning_scale": 0.7}
    return inputs(batch, height, width) | control


SETTINGS = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 2,
    "in_channels": 16,
    "out_channels": 4,
    "joint_attention_dim": 24,
    "axes_dims_rope": (4, 6, 6),
}
CASES = {
    "qwen-image": Case(diffusers.QwenImageTransformer2DModel, SETTINGS, inputs),
    "qwen-image-edit": Case(
        diffusers.QwenImageTransformer2DModel, SETTINGS | {"zero_cond_t": True}, edit_inputs, oldest="0.37"
    ),
    "qwen-image-controlnet": Case(diffusers.QwenImageControlNetModel, SETTINGS, controlnet_inputs),
}
