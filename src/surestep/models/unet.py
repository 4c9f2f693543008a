"""The UNets of DDPM and Stable Diffusion, and their ControlNet."""

from dataclasses import replace
from typing import Any

from surestep.blocks.unet import attention, resampling, resnet, transformer, up_blocks, video_transformer
from surestep.models.spec import Inputs, ModelSpec

_LARGEST_SMALL_SIDE = 32
# Four guided SDXL images of 1024². Beyond it the GPU is the bottleneck, and a graph only holds VRAM.
GRAPH_POSITIONS = 8 * 128 * 128


def _has_small_images(model: Any) -> bool:
    size = model.config.sample_size
    sides = size if isinstance(size, tuple | list) else (size,)
    return all(isinstance(side, int) and side <= _LARGEST_SMALL_SIDE for side in sides)


# These blocks keep no cache, so they may run within any model.
BLOCKS = ModelSpec(
    role="other",
    lora_scale_arg=None,
    rewrites={
        **attention.REWRITES,
        **resampling.REWRITES,
        **resnet.REWRITES,
        **transformer.REWRITES,
        **up_blocks.REWRITES,
        **video_transformer.REWRITES,
    },
    processors=attention.PROCESSORS,
)
UNCONDITIONAL = replace(
    BLOCKS,
    role="denoiser",
    inputs=Inputs("sample", "timestep"),
    graph_limit=3 * GRAPH_POSITIONS,
    has_integer_timesteps=True,
    has_small_images=_has_small_images,
    step_cache="deep_cache",
    parallel="batch",
)
CONDITIONAL = replace(
    BLOCKS,
    role="denoiser",
    inputs=Inputs("sample", "timestep", "encoder_hidden_states"),
    lora_scale_arg="cross_attention_kwargs",
    before_lora_scale=(
        *("time_embedding", "class_embedding", "add_embedding"),
        *("encoder_hid_proj", "conv_in", "position_net"),
    ),
    graph_limit=4 * GRAPH_POSITIONS,
    step_cache="deep_cache",
    parallel="batch",
)
CONTROLNET = replace(
    CONDITIONAL,
    role="controlnet",
    inputs=CONDITIONAL.inputs._replace(strength="conditioning_scale"),
    parallel=None,
)
