"""Linear layers that another library has quantized. Each only computes, so its block stays fast."""

import sys
from typing import Any

import torch
from torch import nn

from surestep.runtime.patching import can_install, is_library_wrapper, is_wrapped
from surestep.weights.channels_last import is_plain_tensor
from surestep.weights.host import OffloadedWeight

_CLASSES = {
    ("diffusers.quantizers.gguf.utils", "GGUFLinear"): "GGUF",
    ("bitsandbytes.nn.modules", "Linear4bit"): "bitsandbytes",
    ("bitsandbytes.nn.modules", "Linear8bitLt"): "bitsandbytes",
}
_CASTING = "layerwise_casting"


def quantizer_of(module: nn.Module) -> str | None:
    """What has quantized it, if it is such a layer and runs no other code."""
    if not isinstance(module, nn.Linear) or module._forward_hooks or module._forward_pre_hooks:
        return None
    if is_wrapped(module):
        return "layerwise casting" if compute_dtype_of(module) else None
    cls = type(module)
    if cls is nn.Linear:
        return "torchao" if type(module._parameters.get("weight")).__module__.startswith("torchao.") else None
    return _CLASSES.get((cls.__module__, cls.__name__)) if _has_own_forward(cls) else None


def compute_dtype_of(module: nn.Module) -> torch.dtype | None:
    """Of a linear layer whose only hook is that of layerwise casting."""
    attributes = vars(module)
    hooks: Any = getattr(attributes.get("_diffusers_hook"), "hooks", ())
    if type(module) is not nn.Linear or list(hooks) != [_CASTING] or "_hf_hook" in attributes:
        return None
    weights = (weight for weight in module._parameters.values() if weight is not None)
    is_plain = all(is_plain_tensor(weight) or type(weight) is OffloadedWeight for weight in weights)
    is_alone = is_library_wrapper(attributes.get("forward")) and can_install(module)
    return hooks[_CASTING].compute_dtype if is_plain and is_alone else None


def _has_own_forward(cls: Any) -> bool:
    """By file, since `functools.wraps` copies a function's names."""
    return (
        getattr(getattr(cls.forward, "__code__", None), "co_filename", "")
        == sys.modules[cls.__module__].__file__
    )
