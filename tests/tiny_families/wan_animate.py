import diffusers
import torch
from seeding import noise
from tiny_case import Case


def inputs(batch, height, width):
    """The reference image's latent frame, and two more for five frames of the face."""
    size = height // 2 * 2, width // 2 * 2
    return {
        "hidden_states": noise(batch, 12, 3, *size),
        "encoder_hidden_states": noise(batch, 512, 24),
        "timestep": torch.full((batch,), 500),
        "encoder_hidden_states_image": noise(batch, 5, 12),
        "pose_hidden_states": noise(batch, 4, 2, *size),
        "face_pixel_values": noise(batch, 3, 5, 4, 4),
    }


SETTINGS = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 2,
    "in_channels": 12,
    "latent_channels": 4,
    "out_channels": 4,
    "text_dim": 24,
    "ffn_dim": 32,
    "image_dim": 12,
    "added_kv_proj_dim": 48,
    "motion_encoder_channel_sizes": {"4": 8},
    "motion_encoder_size": 4,
    "motion_style_dim": 8,
    "motion_dim": 4,
    "motion_encoder_dim": 8,
    "face_encoder_hidden_dim": 16,
    "face_encoder_num_heads": 2,
    "inject_face_latents_blocks": 1,
}
CASES = {"wan-animate": Case(diffusers.WanAnimateTransformer3DModel, SETTINGS, inputs, oldest="0.37")}
