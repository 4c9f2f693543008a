import diffusers
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width, frames=3):
    return {
        "sample": noise(batch, 4, frames, height, width),
        "timestep": 500,
        "encoder_hidden_states": noise(batch * frames, 7, 24),
    }


SETTINGS = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion"),
    "up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion"),
    "cross_attention_dim": 24,
    "num_attention_heads": 2,
    "motion_num_attention_heads": 2,
    "motion_max_seq_length": 4,
    "norm_num_groups": 8,
}
CASES = {"animatediff": Case(diffusers.UNetMotionModel, SETTINGS, inputs)}
