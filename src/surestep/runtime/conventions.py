"""The models that we attach to, and what their arguments mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import (
    AutoencoderKLCogVideoX,
    AutoencoderKLQwenImage,
    AutoencoderKLWan,
    CogVideoXTransformer3DModel,
    ControlNetModel,
    FluxTransformer2DModel,
    SD3Transformer2DModel,
    UNet2DConditionModel,
    UNet2DModel,
    UNetSpatioTemporalConditionModel,
    WanTransformer3DModel,
)
from diffusers.models.autoencoders.autoencoder_kl_temporal_decoder import TemporalDecoder
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.cache_utils import CacheMixin
from diffusers.utils import USE_PEFT_BACKEND, scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn

from surestep.runtime.dispatch import STAND_IN, ReplacedForward
from surestep.runtime.guards.opaque import REPLACED, is_from_library
from surestep.utils import arguments, torch_private

DENOISERS = (UNet2DModel, UNet2DConditionModel, ControlNetModel, UNetSpatioTemporalConditionModel)
# Guarded as a whole, from `_encode` and `_decode`: their halves advance caches, so a rerun must start there.
CAUSAL_VAES = (AutoencoderKLCogVideoX, AutoencoderKLQwenImage, AutoencoderKLWan)
MODELS = (*DENOISERS, Encoder, Decoder, TemporalDecoder, *CAUSAL_VAES)
_REWRITTEN_TRANSFORMERS = (
    CogVideoXTransformer3DModel,
    FluxTransformer2DModel,
    SD3Transformer2DModel,
    WanTransformer3DModel,
)

# The argument in which each model's forward looks for a LoRA scale.
_SCALED_THROUGH = {
    "cross_attention_kwargs": (UNet2DConditionModel, ControlNetModel),
    "joint_attention_kwargs": (FluxTransformer2DModel, SD3Transformer2DModel),
    "attention_kwargs": (CogVideoXTransformer3DModel, WanTransformer3DModel),
}

# Four guided SDXL images of 1024². Beyond it the GPU is the bottleneck, and a graph only holds memory.
_MOST_LAUNCH_BOUND_POSITIONS = 8 * 128 * 128
# Four of FLUX's images of 1024², or two guided ones of SD3's.
_MOST_LAUNCH_BOUND_LATENTS = 2**20
_LARGEST_SMALL_SIDE = 32


def is_transformer(model: nn.Module) -> bool:
    """Or any other model that declares repeated blocks."""
    if isinstance(model, MODELS) or hasattr(type(model), "decode"):  # A VAE's `forward` is never called.
        return False
    return isinstance(model, CacheMixin | SD3Transformer2DModel) or bool(
        getattr(model, "_repeated_blocks", None)
    )


def is_compiled(model: nn.Module) -> bool:
    """Whether it has no rewrites, so that its blocks go to torch.compile."""
    return not isinstance(model, _REWRITTEN_TRANSFORMERS) and is_transformer(model)


def takes_graphs(model: nn.Module) -> bool:
    """A causal VAE keeps the GPU busy with few launches."""
    return not isinstance(model, CAUSAL_VAES)


def reads_caches_once(model: nn.Module) -> bool:
    """diffusers' loops over a clip's chunks do. A subclass may go back to an earlier cache."""
    loops = (
        getattr(type(model), name, None) for name in ("_encode", "_decode", "tiled_encode", "tiled_decode")
    )
    return isinstance(model, CAUSAL_VAES) and all(map(is_from_library, loops))


def is_denoiser(model: nn.Module) -> bool:
    return isinstance(model, DENOISERS) or is_transformer(model)


def is_parallel(model: nn.Module) -> bool:
    """Whether it exchanges tensors with its copies in other processes."""
    return getattr(model, "_parallel_config", None) is not None


def why_calls_matter(model: nn.Module, named: dict[str, Any]) -> str | None:
    """Why a transformer's call may be neither skipped nor repeated."""
    if isinstance(named.get(STAND_IN), ReplacedForward):
        return REPLACED
    if vars(model).get("_is_cached"):
        return "has cache-dit's cache"
    for name, value in named.items():
        if "cache" in name and value is not None and value is not False:
            return f"was given a {name}"
    for module in model.modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
        if any(hook._is_stateful for hook in hooks.values()):
            return "has one of diffusers' caches"
    try:
        arguments.describe(named)
    except TypeError as error:
        return str(error)
    return None


def why_eager_here(device_type: str) -> str | None:
    """What surrounds the call, if that wants to see the model's own operations."""
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return "runs under autocast"
    if torch_private.has_global_hooks():
        return "runs under a hook on all modules"
    if torch.jit.is_tracing() or (device_type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return "is being traced or captured"
    return None


def launches_dominate(model: nn.Module, named: dict[str, Any]) -> bool:
    """VAEs are left out: they make few launches, and run once for an image."""
    if isinstance(model, _REWRITTEN_TRANSFORMERS):
        latents = named.get("hidden_states")
        return isinstance(latents, Tensor) and latents.numel() <= _MOST_LAUNCH_BOUND_LATENTS
    sample = named.get("sample")
    if not isinstance(model, DENOISERS) or not isinstance(sample, Tensor) or sample.dim() < 4:
        return False
    return sample.numel() <= _MOST_LAUNCH_BOUND_POSITIONS * sample.shape[-3]


def has_small_images(model: nn.Module) -> bool:
    """Going by what it was trained on. Its launches then cost the host more than the GPU."""
    if not isinstance(model, UNet2DModel):
        return False
    size = model.config.sample_size
    sides = size if isinstance(size, tuple | list) else (size,)
    return all(isinstance(side, int) and side <= _LARGEST_SMALL_SIDE for side in sides)


def timestep_as_tensor(model: nn.Module, named: dict[str, Any]) -> None:
    """Convert a Python timestep as the model would, so that one graph serves every step."""
    timestep = named.get("timestep")
    if isinstance(timestep, int | float):
        exact = isinstance(timestep, float) and not isinstance(model, UNet2DModel)
        named["timestep"] = torch.tensor(
            timestep, dtype=torch.float64 if exact else torch.int64, device="cpu"
        )


def take_output_scale(model: nn.Module, named: dict[str, Any]) -> float:
    """Remove a ControlNet's strength, which only multiplies its outputs."""
    if has_forward_of(model, ControlNetModel) and isinstance(named.get("conditioning_scale"), int | float):
        return float(named.pop("conditioning_scale"))
    return 1.0


@contextmanager
def lora_scale_applied(model: nn.Module, kwargs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Do what the model's forward does with a LoRA scale, but around it, where a graph can see the result."""
    name = next((name for name, kinds in _SCALED_THROUGH.items() if has_forward_of(model, *kinds)), "")
    extras = kwargs.get(name)
    is_replaced = isinstance(kwargs.get(STAND_IN), ReplacedForward)
    if is_replaced or not (USE_PEFT_BACKEND and isinstance(extras, dict) and "scale" in extras):
        yield kwargs
        return
    extras = dict(extras)
    scale = extras.pop("scale")
    scale_lora_layers(model, scale)
    try:
        yield kwargs | {name: extras}
    finally:
        unscale_lora_layers(model, scale)


def has_forward_of(model: nn.Module, *kinds: Any) -> bool:
    """A subclass that inherits it counts too."""
    return any(type(model).forward is kind.forward for kind in kinds)
