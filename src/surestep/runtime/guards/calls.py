"""What surrounds a model's call, and whether that call may be skipped or repeated."""

from typing import Any

import torch
from torch import nn

from surestep.runtime.dispatch import Invocation
from surestep.utils import arguments, torch_private
from surestep.utils.reasons import REPLACED, Reason
from surestep.utils.signatures import argument_names


def named_arguments(model: nn.Module, call: Invocation) -> dict[str, Any]:
    """Without those that the model's forward takes as `*args`."""
    return dict(zip(argument_names(model), call.args, strict=False)) | call.kwargs


def is_parallel(model: nn.Module) -> bool:
    """Whether it exchanges tensors with its copies in other processes."""
    return getattr(model, "_parallel_config", None) is not None


def why_calls_matter(model: nn.Module, call: Invocation) -> Reason | None:
    """Why a transformer's call may be neither skipped nor repeated."""
    if call.is_replaced:
        return REPLACED
    if vars(model).get("_is_cached"):
        return Reason("has cache-dit's cache")
    named = named_arguments(model, call)
    for name, value in named.items():
        if "cache" in name and value is not None and value is not False:
            return Reason(f"was given a {name}")
    for module in model.modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
        if any(hook._is_stateful for hook in hooks.values()):
            return Reason("has one of diffusers' caches")
    try:
        arguments.describe(named)
    except TypeError as error:
        return Reason(str(error))
    return None


def why_eager_here(device_type: str) -> Reason | None:
    """What surrounds the call, if that wants to see the model's own operations."""
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return Reason("runs under autocast")
    if torch_private.has_global_hooks():
        return Reason("runs under a hook on all modules")
    if torch.jit.is_tracing() or (device_type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return Reason("is being traced or captured")
    return None
