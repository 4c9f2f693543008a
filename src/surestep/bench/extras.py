"""What people add to a UNet. Each function adds it, and returns what to speed up and what to call."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surestep.bench.models import noise

Extended = tuple[nn.Module, Callable[..., Any]]
LORA_RANK, LORA_TARGETS = 32, ["to_q", "to_k", "to_v", "to_out.0"]


def unchanged(unet: Any) -> Extended:
    return unet, unet


def with_lora(unet: Any) -> Extended:
    """Active, and not merged."""
    from peft import LoraConfig

    unet.add_adapter(LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=LORA_TARGETS))
    _fill([weight for name, weight in unet.named_parameters() if "lora_" in name])
    return unet.eval().requires_grad_(False), unet


def with_controlnet(unet: Any) -> Extended:
    with unet.device:
        controlnet = diffusers.ControlNetModel.from_unet(unet)
    nn.Module.to(controlnet, unet.dtype).eval().requires_grad_(False)
    # These start at zero, or from values that no seed of ours decides.
    _fill([weight for name, weight in controlnet.named_parameters() if name.startswith("controlnet_")])
    images: dict[torch.Size, Tensor] = {}

    def step(sample: Tensor, **conditions: Any) -> Any:
        if sample.shape not in images:
            shape = (len(sample), 3, *(8 * side for side in sample.shape[2:]))
            images[sample.shape] = noise(shape, sample.device, sample.dtype)
        down, middle = controlnet(
            sample, controlnet_cond=images[sample.shape], conditioning_scale=0.5, **conditions
        )
        return unet(
            sample, down_block_additional_residuals=down, mid_block_additional_residual=middle, **conditions
        )

    return nn.ModuleDict({"controlnet": controlnet, "unet": unet}), step


def with_processor(unet: Any) -> Extended:
    unet.set_attn_processor(_SharperAttention())
    return unet, unet


def with_hook(unet: Any) -> Extended:
    for block in unet.mid_block.resnets:
        block.register_forward_hook(lambda module, args, output: 0.9 * output)
    return unet, unet


class _SharperAttention:
    """A processor that surestep knows nothing of."""

    def __call__(self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Any = None, **_: Any) -> Any:
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        query, key, value = (
            projected.unflatten(2, (attn.heads, -1)).transpose(1, 2)
            for projected in (attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context))
        )
        mixed = F.scaled_dot_product_attention(query, key, value, scale=1.2 * attn.scale)
        return attn.to_out[0](mixed.transpose(1, 2).flatten(2))


def _fill(weights: list[Any]) -> None:
    with torch.no_grad():
        for weight in weights:
            # Rounded to fp16, so that the reference has the same numbers.
            weight.copy_((noise(weight.shape, weight.device, torch.float32) / 64).half())
