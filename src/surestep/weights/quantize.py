"""Which of a model's weights are stored in FP8, and the change to that form and back."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from diffusers import UNetSpatioTemporalConditionModel
from diffusers.models.resnet import SpatioTemporalResBlock
from torch import Tensor, nn

from surestep.blocks.unet import transformer, video_transformer
from surestep.models import rewrites
from surestep.ops.backend import DTYPES
from surestep.runtime import conventions
from surestep.runtime.guards.opaque import has_library_hook, is_plain_tensor
from surestep.runtime.stats import Options
from surestep.utils.interrupts import uninterrupted
from surestep.utils.names import is_within, join_names
from surestep.weights.tensor import QuantizedWeight, Stored, as_parameter

# A UNet's other matmuls are too small to pay for a pass that narrows their input.
_IN_A_UNET = re.compile(r"(attn1\.to_(q|k|v|qkv)|attn2\.to_q|ff(_in)?\.net\.0\.proj)(\.base_layer)?")
# All but the modulation, where an error would shift every token alike.
_IN_A_DIT = re.compile(
    r"(attn\d?\.(to|add)_\w+(\.0)?|ff\w*\.net\.(0\.proj|2)|proj_mlp|proj_out)(\.base_layer)?"
)
_IN_A_VIDEO_RESNET = re.compile(r"(spatial|temporal)_res_block\.conv[12](\.base_layer)?")
_PATTERNS: dict[type, re.Pattern[str]] = {
    **dict.fromkeys(rewrites.DITS, _IN_A_DIT),
    transformer.BasicTransformerBlock: _IN_A_UNET,
    video_transformer.TemporalBasicTransformerBlock: _IN_A_UNET,
}


def settle(model: nn.Module, options: Options) -> int:
    """Hold the weights that `options` ask for, and release all others. Returns how many are held."""
    wanted = set(_large_layers(model, options.ignored)) if options.fp8 and not why_not(model) else set()
    with torch.inference_mode(False), torch.no_grad():
        for layer in model.modules():
            weight = layer._parameters.get("weight")
            if layer in wanted and not isinstance(weight, QuantizedWeight):
                _hold(layer)
            elif layer not in wanted and (isinstance(weight, QuantizedWeight) or _has_hook(layer)):
                _release(layer)
    return len(wanted)


def why_none(model: nn.Module) -> str:
    """Why `settle` has found nothing to quantize."""
    if conventions.is_compiled(model):
        return f"is a {type(model).__name__}, and only rewritten models can be quantized"
    if obstacle := why_not(model):
        return f"cannot be quantized: {obstacle}"
    weights = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
    if not all(is_plain_tensor(weight) and weight.dtype in DTYPES for weight in weights):
        return "has weights that are quantized already"
    return "has no transformer block that is accelerated"


def why_not(model: nn.Module) -> str | None:
    if any(
        has_library_hook(module) and _moves_weights(module)
        for module in model.modules()
        if module is not model
    ):
        return "its layers are offloaded or cast one by one"
    return None


def _moves_weights(module: nn.Module) -> bool:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    return "_hf_hook" in vars(module) or any("offload" in name or "casting" in name for name in hooks)


def _large_layers(model: nn.Module, ignored: tuple[str, ...]) -> Iterator[nn.Module]:
    resnets = dict.fromkeys(_inner_resnets(model), _IN_A_VIDEO_RESNET)
    for path, block in model.named_modules():
        if pattern := _PATTERNS.get(type(block)) or resnets.get(block):
            for name, layer in block.named_modules():
                if type(layer) not in (nn.Linear, nn.Conv2d, nn.Conv3d) or not pattern.fullmatch(name):
                    continue
                weight: Any = layer.weight
                is_ours = is_plain_tensor(weight) or isinstance(weight, QuantizedWeight)
                is_usual = is_ours and weight.dtype in DTYPES and not weight.is_meta
                if is_usual and not is_within(join_names(path, name), ignored):
                    yield layer


def _inner_resnets(model: Any) -> list[nn.Module]:
    """The outermost level is the most sensitive, and a still image has too few pixels for our tiles."""
    if not isinstance(model, UNetSpatioTemporalConditionModel):
        return []
    unet: Any = model
    levels = (*unet.down_blocks[1:], unet.mid_block, *unet.up_blocks[:-1])
    return [block for level in levels for block in level.modules() if type(block) is SpatioTemporalResBlock]


def _hold(layer: Any) -> None:
    weight = layer.weight
    if not _has_hook(layer):
        layer.register_state_dict_post_hook(_give_original)
    _replace_weight(layer, as_parameter(Stored(weight, weight.device), weight.requires_grad))


def _release(layer: Any) -> None:
    if isinstance(weight := layer.weight, QuantizedWeight):
        _replace_weight(layer, nn.Parameter(weight.stored.exact(), weight.requires_grad))
    for key in [key for key, hook in layer._state_dict_hooks.items() if hook is _give_original]:
        del layer._state_dict_hooks[key]


def _replace_weight(layer: Any, new: Tensor) -> None:
    """As the same object where PyTorch allows that: offloading and optimisers keep lists of them."""
    with uninterrupted():  # The swap has several steps.
        try:
            torch.utils.swap_tensors(layer.weight, new)
        except RuntimeError:
            layer.weight = new


def _has_hook(layer: nn.Module) -> bool:
    return _give_original in layer._state_dict_hooks.values()


def _give_original(layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Saving needs a tensor with a storage, and the GPU may have no room for it."""
    entry = state.get(f"{prefix}weight")
    if isinstance(entry, QuantizedWeight) and entry is not layer.weight:
        state[f"{prefix}weight"] = entry.stored.original.detach()
