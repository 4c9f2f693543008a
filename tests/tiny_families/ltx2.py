import diffusers
import torch
from seeding import noise
from tiny_case import Case

AUDIO_TOKENS = 5


def inputs(batch, height, width, widths=(24, 24)):
    """Two frames. Each prompt has its own padding."""
    mask = torch.ones(batch, 7, dtype=torch.int64).tril(2)
    timestep = torch.linspace(2, 5, batch)
    return {
        "hidden_states": noise(batch, 2 * (height // 2) * width, 8),
        "audio_hidden_states": noise(batch, AUDIO_TOKENS, 4),
        "encoder_hidden_states": noise(batch, 7, widths[0]),
        "audio_encoder_hidden_states": noise(batch, 7, widths[1]).flip(1),
        "timestep": timestep,
        "sigma": timestep,
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask.flip(1),
        "num_frames": 2,
        "height": height // 2,
        "width": width,
        "audio_num_frames": AUDIO_TOKENS,
    }


def inputs_from_image(batch, height, width):
    """The first frame is given, so its tokens have timestep 0. STG skips the last block's self-attention."""
    named = inputs(batch, height, width, widths=(48, 32))
    is_generated = torch.arange(2).repeat_interleave(height // 2 * width)
    return named | {
        "timestep": named["timestep"][:, None] * is_generated,
        "audio_timestep": named["timestep"],
        "spatio_temporal_guidance_blocks": [1],
    }


SETTINGS = {
    "in_channels": 8,
    "out_channels": 8,
    "num_attention_heads": 4,
    "attention_head_dim": 12,
    "cross_attention_dim": 48,
    "audio_in_channels": 4,
    "audio_out_channels": 4,
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 16,
    "audio_cross_attention_dim": 32,
    "num_layers": 2,
    "caption_channels": 24,
}
NEWER = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
SETTINGS_2_3 = SETTINGS | dict.fromkeys(NEWER, True) | {"rope_type": "split", "use_prompt_embeddings": False}
MODEL = getattr(diffusers, "LTX2VideoTransformer3DModel", None)
CASES = {
    "ltx2.3": Case(MODEL, SETTINGS_2_3, lambda *size: inputs(*size, widths=(48, 32)), oldest="0.38"),
    "ltx2.3-from-image": Case(MODEL, SETTINGS_2_3, inputs_from_image, oldest="0.38"),
    "ltx2-interleaved": Case(MODEL, SETTINGS, inputs, oldest="0.38"),
}
