"""Tell the modules that run only code we know from those that may do anything."""

import os
import sys
from functools import cache
from typing import Any

from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from surestep.blocks import lora
from surestep.blocks.dit import attention as dit_attention
from surestep.blocks.unet import attention
from surestep.runtime.patching import Patch, is_wrapped
from surestep.weights.channels_last import ChannelsLastWeight
from surestep.weights.tensor import QuantizedWeight

IGNORED = "is ignored"
HOOKED = "has a hook"
REPLACED = "has a replaced forward"
# The layers that leave their work to a processor.
ATTENTION: Any = Attention | AttentionModuleMixin
_PLAIN_TENSORS = (Tensor, nn.Parameter, ChannelsLastWeight)
_KNOWN_TENSORS = (*_PLAIN_TENSORS, QuantizedWeight)
_PROCESSORS = (*attention.PROCESSORS, *dit_attention.PROCESSORS)


def why_opaque(module: nn.Module, capturable: tuple[type, ...] = (), heeds_hooks: bool = True) -> str | None:
    """The user vouches for the code of `capturable` processors, but not for hooks around it."""
    if type(module) not in capturable and (reason := why_altered(module)):
        return reason
    if reason := why_unsteady(module, heeds_hooks):
        return reason
    if isinstance(module, ATTENTION):
        kind = type(module.processor)
        is_known = kind in _PROCESSORS and is_from_library(kind.__call__)
        if not is_known and kind not in capturable:
            return f"{attention.HAS_PROCESSOR} {kind.__name__}"
    return lora.why_unusual(module) if lora.is_lora(module) else None


def why_untraceable(module: nn.Module, capturable: tuple[type, ...]) -> str | None:
    """torch.compile follows any class's code, but not what is added to a module later."""
    processor = getattr(module, "processor", None)
    kind = type(processor)
    code = kind.forward if issubclass(kind, nn.Module) else kind.__call__
    # A user's is often there for its side effects, such as saving attention maps.
    if callable(processor) and kind not in capturable and not is_from_library(code):
        return f"{attention.HAS_PROCESSOR} {kind.__name__}"
    return why_altered(module, trusts_its_class=True) or why_unsteady(module)


def why_altered(module: nn.Module, trusts_its_class: bool = False) -> str | None:
    """Why the module's own forward may not be the one that our rewrite was written from."""
    kind = type(module)
    if not (trusts_its_class or (is_from_library(kind.forward) and is_from_library(kind.__call__))):
        return f"is a {kind.__name__} with code of its own"
    if kind.__module__.startswith("peft") and not lora.is_lora(module):
        return f"is an adapter of the kind {kind.__module__}.{kind.__name__}"
    if not all(
        type(weight) in _KNOWN_TENSORS for weight in module._parameters.values() if weight is not None
    ):
        return "has quantized or wrapped weights"
    for name, value in vars(module).items():
        if name != "forward" and callable(value) and hasattr(kind, name) and not isinstance(value, Patch):
            return f"has a replaced {name}"
    return None


def has_library_hook(module: nn.Module) -> bool:
    """Whether accelerate or diffusers has hooked the module, as they do to move or cast its weights."""
    attributes = vars(module)
    return "_hf_hook" in attributes or bool(getattr(attributes.get("_diffusers_hook"), "hooks", None))


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TENSORS


def why_unsteady(module: nn.Module, heeds_hooks: bool = True) -> str | None:
    if heeds_hooks and (module._forward_hooks or module._forward_pre_hooks):
        return HOOKED
    if is_wrapped(module):
        return "has an offloading or other hook" if has_library_hook(module) else REPLACED
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return "drops out at random in training mode"
    return None


def is_from_library(function: Any) -> bool:
    # By file, since `functools.wraps` copies every name that a function carries.
    return _is_library_file(getattr(getattr(function, "__code__", None), "co_filename", ""))


@cache
def _is_library_file(file: str) -> bool:
    packages = (sys.modules.get(name) for name in ("torch", "diffusers", "peft", "transformers"))
    return any(package and file.startswith(os.path.join(package.__path__[0], "")) for package in packages)
