"""Notice what other nodes have done to a model, which our counterpart of it would leave out."""

import os
from typing import Any

import comfy.sd
import torch
from torch import nn

from surestep.runtime.guards.opaque import is_from_library
from surestep.weights.channels_last import is_plain_tensor

_CORE_FOLDER = os.path.join(os.path.dirname(comfy.sd.__file__), "")
_PATCHES = ("patches", "object_patches", "weight_wrapper_patches", "hook_patches", "injections")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "weight_function", "bias_function")
_METHODS = ("forward", "_forward", "encode", "decode", "_conv_forward")
_SETTINGS = ("padding_mode", "padding", "stride", "dilation", "eps", "causal", "sample", "heads")
_SETTINGS_OF_NOISE = ("timestep_conditioning", "decode_timestep", "decode_noise_scale")
_SAMPLED_VALUES = 8


def why_patched(vae: Any) -> str | None:
    for name in _PATCHES:
        if getattr(vae.patcher, name, None):
            return f"another node has added {name.replace('_', ' ')} to it"
    for name, value in vars(vae).items():
        if callable(value) and hasattr(comfy.sd.VAE, name):
            return f"another node has replaced its {name}"
    return why_altered(vae.first_stage_model)


def why_altered(model: nn.Module) -> str | None:
    classes = set()
    for name, module in model.named_modules():
        if fault := _why_not_plain(module) or (type(module) not in classes and _why_not_core(type(module))):
            return f"its layer {name} {fault}" if name else f"its model {fault}"
        classes.add(type(module))
    return None


def fingerprint(vae: Any) -> list[Any]:
    """Changes with the model's settings or weights. Inference tensors count no writes, so it reads values."""
    values = []
    for module in vae.first_stage_model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                values.append(tensor.as_strided((min(_SAMPLED_VALUES, tensor.numel()),), (1,)).cpu())
    # As bytes, since NaN does not equal itself.
    sampled = torch.cat(values).detach().float().numpy().tobytes()
    return [vae.vae_dtype, vae.device, settings_of(vae.first_stage_model), sampled]


def settings_of(model: nn.Module) -> list[Any]:
    return [(type(each), *map(vars(each).get, _SETTINGS + _SETTINGS_OF_NOISE)) for each in model.modules()]


def is_core_code(function: Any) -> bool:
    """Whether ComfyUI or PyTorch defines it. Undoing an object patch leaves such a method on the instance."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return file.startswith(_CORE_FOLDER) or is_from_library(function)


def _why_not_plain(module: nn.Module) -> str | None:
    attributes = vars(module)
    if any(map(attributes.get, _HOOKS)):
        return "has a hook"
    if not all(map(is_core_code, filter(callable, attributes.values()))):
        return "runs another node's code"
    if attributes.get("sample") is True:
        return "samples its latents at random"
    if not all(weight is None or is_plain_tensor(weight) for weight in module._parameters.values()):
        return "has quantized weights"
    return None


def _why_not_core(cls: type) -> str | None:
    is_core = all(is_core_code(getattr(cls, name)) for name in _METHODS if hasattr(cls, name))
    return None if is_core else "runs another node's code"
