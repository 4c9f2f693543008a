"""Tiny models of each supported class, with seeded random weights, and inputs of any size for them."""

import copy
import pkgutil
from importlib import import_module

import diffusers
import peft
import tiny_families
import torch
from seeding import noise, seeded
from tiny_case import Case

import surestep
from surestep.utils.metrics import distance
from surestep.utils.support import has_diffusers

__all__ = ["Case", "noise", "seeded"]

WIDTHS = (32, 64)
TEXT_BLOCKS = {
    "block_out_channels": WIDTHS,
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 24,
    "attention_head_dim": 2,
    "norm_num_groups": 8,
}
TEXT_UNET = TEXT_BLOCKS | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
ENCODER = {"block_out_channels": WIDTHS, "down_block_types": ("DownEncoderBlock2D",) * 2}


def add_lora(model, **settings):
    config = peft.LoraConfig(
        r=2,
        target_modules=["to_q", "to_out.0", "proj", "proj_in", "conv1", "linear_1"],
        # diffusers calls this one with `input=`, which a LoRA layer does not take.
        exclude_modules=r".*motion_modules\.\d+\.proj_in"
        if isinstance(model, diffusers.UNetMotionModel)
        else None,
        **settings,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.add_adapter(config)
    for name, weight in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.copy_(0.2 * noise(*weight.shape))


def text_inputs(batch, height, width):
    return {
        "sample": noise(batch, 4, height, width),
        "timestep": 500,
        "encoder_hidden_states": noise(batch, 7, 24),
    }


def sdxl_inputs(batch, height, width):
    added = {"text_embeds": noise(batch, 16), "time_ids": noise(batch, 6)}
    return text_inputs(batch, height, width) | {"timestep": torch.tensor(321.5), "added_cond_kwargs": added}


def svd_inputs(batch, height, width, frames=3):
    return {
        "sample": noise(batch, frames, 8, height, width),
        "timestep": 1.25,
        "encoder_hidden_states": noise(batch, 1, 24),
        "added_time_ids": noise(batch, 3),
    }


VAE = ENCODER | {"up_block_types": ("UpDecoderBlock2D",) * 2, "norm_num_groups": 8}
VIDEO_VAE = ENCODER | {"layers_per_block": 2}
CASES = {
    "ddpm": Case(
        diffusers.UNet2DModel,
        {
            "block_out_channels": WIDTHS,
            "layers_per_block": 1,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
            "downsample_padding": 0,
            "mid_block_scale_factor": 1.5,
        },
        # This UNet takes only even sizes.
        lambda batch, height, width: {
            "sample": noise(batch, 3, height // 2 * 2, width // 2 * 2),
            "timestep": 40,
        },
    ),
    "sd15": Case(diffusers.UNet2DConditionModel, TEXT_UNET, text_inputs),
    "sd21": Case(
        diffusers.UNet2DConditionModel,
        TEXT_UNET | {"use_linear_projection": True, "upcast_attention": True, "attention_head_dim": (2, 4)},
        text_inputs,
    ),
    "sdxl": Case(
        diffusers.UNet2DConditionModel,
        TEXT_UNET
        | {
            "use_linear_projection": True,
            "transformer_layers_per_block": (2, 1),
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 6 * 8 + 16,
        },
        sdxl_inputs,
    ),
    "controlnet": Case(
        diffusers.ControlNetModel,
        TEXT_BLOCKS | {"conditioning_embedding_out_channels": (8, 16)},
        lambda batch, height, width: (
            text_inputs(batch, height, width)
            | {"controlnet_cond": noise(batch, 3, 2 * height, 2 * width), "conditioning_scale": 0.7}
        ),
    ),
    "svd": Case(
        diffusers.UNetSpatioTemporalConditionModel,
        {
            "block_out_channels": WIDTHS,
            "layers_per_block": 1,
            "down_block_types": ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
            "up_block_types": ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
            "cross_attention_dim": 24,
            "num_attention_heads": (2, 4),
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 3 * 8,
        },
        svd_inputs,
    ),
    "vae-decode": Case(diffusers.AutoencoderKL, VAE, lambda b, h, w: {"z": noise(b, 4, h, w)}, "decode"),
    "vae-encode": Case(diffusers.AutoencoderKL, VAE, lambda b, h, w: {"x": noise(b, 3, h, w)}, "encode"),
    "video-vae-decode": Case(
        diffusers.AutoencoderKLTemporalDecoder,
        VIDEO_VAE,
        lambda b, h, w: {"z": noise(3 * b, 4, h, w), "num_frames": 3},
        "decode",
    ),
    "video-vae-encode": Case(
        diffusers.AutoencoderKLTemporalDecoder, VIDEO_VAE, lambda b, h, w: {"x": noise(b, 3, h, w)}, "encode"
    ),
}
CASES["small-ddpm"] = CASES["ddpm"]._replace(settings=CASES["ddpm"].settings | {"sample_size": 8})


def flux_inputs(batch, height, width):
    return {
        "hidden_states": noise(batch, height * width, 8),
        "encoder_hidden_states": noise(batch, 7, 24),
        "pooled_projections": noise(batch, 12),
        # Exact in half precision, also times 1000.
        "timestep": torch.full((batch,), 0.5),
        "guidance": torch.full((batch,), 4.0),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, height, width))).float(),
        "txt_ids": torch.zeros(7, 3),
    }


def dit_inputs(*leading, words=7):
    def inputs(batch, height, width):
        return {
            "hidden_states": noise(batch, *leading, height // 2 * 2, width // 2 * 2),
            "encoder_hidden_states": noise(batch, words, 24),
            "timestep": torch.full((batch,), 500),
        }

    return inputs


def sd3_inputs(batch, height, width):
    return dit_inputs(4)(batch, height, width) | {"pooled_projections": noise(batch, 12)}


def wan_image_inputs(batch, height, width):
    """As 2.1's from an image, and with a timestep for each token as 2.2's 5B model has."""
    timesteps = 100 * (torch.arange(batch * 2 * (height // 2) * (width // 2)) % 7).view(batch, -1)
    extras = {"encoder_hidden_states_image": noise(batch, 5, 12), "timestep": timesteps}
    return dit_inputs(4, 2, words=512)(batch, height, width) | extras


def rotary_inputs(batch, height, width):
    angles = noise(3 * (height // 2) * (width // 2), 8).repeat_interleave(2, 1)
    return dit_inputs(3, 4)(batch, height, width) | {"image_rotary_emb": (angles.cos(), angles.sin())}


# Three heads, and Wan's 12 wide, so that neither is a power of two.
HEADS = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4}
SD3 = HEADS | {"joint_attention_dim": 24, "caption_projection_dim": 48, "pooled_projection_dim": 12}
WAN = HEADS | {"attention_head_dim": 12, "text_dim": 24, "ffn_dim": 40}
COGVIDEOX = HEADS | {"time_embed_dim": 8, "text_embed_dim": 24, "max_text_seq_length": 7}
COGVIDEOX |= {"sample_width": 4, "sample_height": 4, "sample_frames": 9}
TRANSFORMERS = {
    "flux": Case(
        diffusers.FluxTransformer2DModel,
        HEADS
        | {"in_channels": 8, "num_single_layers": 2, "joint_attention_dim": 24, "pooled_projection_dim": 12}
        | {"axes_dims_rope": (4, 6, 6), "guidance_embeds": True},
        flux_inputs,
    ),
    "sd3": Case(diffusers.SD3Transformer2DModel, SD3, sd3_inputs),
    "sd3.5": Case(
        diffusers.SD3Transformer2DModel,
        SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": (0,)},
        sd3_inputs,
    ),
    "wan": Case(diffusers.WanTransformer3DModel, WAN, dit_inputs(4, 2)),
    "wan-from-image": Case(
        diffusers.WanTransformer3DModel,
        WAN | {"image_dim": 12, "added_kv_proj_dim": 36, "cross_attn_norm": False},
        wan_image_inputs,
    ),
    "cogvideox-2b": Case(diffusers.CogVideoXTransformer3DModel, COGVIDEOX, dit_inputs(3, 4)),
    "cogvideox-5b": Case(
        diffusers.CogVideoXTransformer3DModel,
        COGVIDEOX | {"use_rotary_positional_embeddings": True},
        rotary_inputs,
    ),
}


def causal_cases(name, cls, settings, growth):
    """Enough frames for a first chunk and two more."""
    return {
        f"{name}-decode": Case(
            cls,
            settings,
            lambda b, h, w: {"z": noise(b, 4, 7 if "cog" in name else 3, h // 2, w // 2)},
            "decode",
        ),
        f"{name}-encode": Case(
            cls,
            settings,
            lambda b, h, w: {"x": noise(b, 3, 25 if "cog" in name else 9, h // 2 * growth, w // 2 * growth)},
            "encode",
        ),
    }


WAN_VAE = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
WAN_VAE |= {"temperal_downsample": [True, True]}
CAUSAL_VAES = {
    **causal_cases(
        "cogvideox-vae",
        diffusers.AutoencoderKLCogVideoX,
        {
            "block_out_channels": (8, 16, 16, 16),
            "latent_channels": 4,
            "layers_per_block": 1,
            "norm_num_groups": 2,
        },
        8,
    ),
    **causal_cases("wan-vae", diffusers.AutoencoderKLWan, WAN_VAE, 4),
    **causal_cases(
        "wan-2.2-vae",
        diffusers.AutoencoderKLWan,
        WAN_VAE | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
        8,
    ),
    **causal_cases(
        "qwen-vae",
        diffusers.AutoencoderKLQwenImage,
        WAN_VAE | {"temperal_downsample": [False, True]},
        4,
    ),
}
CASES |= TRANSFORMERS | CAUSAL_VAES
for _family in pkgutil.iter_modules(tiny_families.__path__):
    CASES |= import_module(f"tiny_families.{_family.name}").CASES
CASES = {name: case for name, case in CASES.items() if has_diffusers(case.oldest)}


def first_cases():
    """The name of the first case of each class, and of each of its methods."""
    return list({(case.cls, case.method): name for name, case in reversed(CASES.items())}.values())[::-1]


class Twins:
    """An accelerated model and a plain one with the same weights."""

    def __init__(self, name, device="cpu", dtype=torch.float32, **options):
        self.case = CASES[name]
        self.plain = self.case.build(device, dtype)
        self.fast = surestep.accelerate(copy.deepcopy(self.plain), **{"strict": True} | options)
        self.tolerance = 1e-5 if dtype == torch.float32 else 1e-2

    def agree(self, *size, calls=1, **changes):
        """Run both, require the same output, and return it. A third call is a graph's first replay."""
        expected = self.case.run(self.plain, *size, **changes)
        for _ in range(calls):
            assert distance(self.case.run(self.fast, *size, **changes), expected) < self.tolerance
        return expected

    def follow(self, change, size=(2, 8, 12), **changes):
        """Apply `change` to both after a first run. It must move the output, and alike in both."""
        before = self.agree(size, calls=3)
        change(self.plain)
        change(self.fast)
        assert distance(self.agree(size, calls=3, **changes), before) > 10 * self.tolerance

    @property
    def report(self):
        return surestep.report(self.fast)
