"""Recognise the hooks that accelerate and diffusers put on modules."""

from torch import nn


def has_library_hook(module: nn.Module) -> bool:
    attributes = vars(module)
    return "_hf_hook" in attributes or bool(getattr(attributes.get("_diffusers_hook"), "hooks", None))


def offloads_weights(module: nn.Module) -> bool:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    return "_hf_hook" in vars(module) or any("offload" in name for name in hooks)


def moves_weights(module: nn.Module) -> bool:
    """Whether a hook offloads or casts the module's weights."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    return offloads_weights(module) or any("casting" in name for name in hooks)
