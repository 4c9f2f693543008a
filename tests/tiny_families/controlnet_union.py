import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width, modes=(1, 3)):
    return {
        "sample": noise(batch, 4, height, width),
        "timestep": 500,
        "encoder_hidden_states": noise(batch, 7, 24),
        "controlnet_cond": [noise(batch, 3, 2 * height, 2 * width, seed=mode) for mode in modes],
        "control_type": torch.tensor([[float(mode in modes) for mode in range(6)]] * batch),
        "control_type_idx": list(modes),
        "conditioning_scale": [0.7] * len(modes),
        "added_cond_kwargs": {"text_embeds": noise(batch, 16), "time_ids": noise(batch, 6)},
    }


SETTINGS = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "cross_attention_dim": 24,
    "attention_head_dim": (2, 4),
    "norm_num_groups": 8,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 6 * 8 + 16,
    "conditioning_embedding_out_channels": (8, 16),
    "num_trans_channel": 32,
    "num_trans_head": 2,
    "num_proj_channel": 32,
}
CASES = {"controlnet-union": Case(diffusers.ControlNetUnionModel, SETTINGS, inputs)}
