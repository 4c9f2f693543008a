"""Tell the modules that run only code we know from those that may do anything."""

import os
import sys
from functools import cache
from typing import Any

from torch import nn

from surestep.blocks import lora
from surestep.blocks.projections import ATTENTION
from surestep.runtime.guards.prequantized import quantizer_of
from surestep.runtime.patching import Patch, is_wrapped
from surestep.utils.hooks import has_library_hook
from surestep.utils.reasons import REPLACED, Code, Reason, has_processor
from surestep.weights.channels_last import is_plain_tensor
from surestep.weights.host import HostWeight


def why_opaque(
    module: nn.Module,
    processors: tuple[type, ...] = (),
    capturable: tuple[type, ...] = (),
    heeds_hooks: bool = True,
) -> Reason | None:
    """We know `processors`. The user answers for `capturable` ones, but not for hooks around them."""
    if quantizer := quantizer_of(module):
        return Reason(f"is quantized by {quantizer}", Code.PREQUANTIZED)
    if type(module) not in capturable and (reason := why_altered(module)):
        return reason
    if reason := why_unsteady(module, heeds_hooks):
        return reason
    if isinstance(module, ATTENTION):
        cls = type(module.processor)
        is_known = cls in processors and is_from_library(cls.__call__)
        if not is_known and cls not in capturable:
            return has_processor(module.processor)
    return lora.why_unusual(module) if lora.is_lora(module) else None


def why_untraceable(module: nn.Module, capturable: tuple[type, ...]) -> Reason | None:
    """torch.compile follows any class's code, but not what is added to a module later."""
    if quantizer_of(module):
        return None
    processor = getattr(module, "processor", None)
    cls = type(processor)
    code = cls.forward if issubclass(cls, nn.Module) else cls.__call__
    # A user's is often there for its side effects, such as saving attention maps.
    if callable(processor) and cls not in capturable and not is_from_library(code):
        return has_processor(processor)
    return why_altered(module, trusts_its_class=True) or why_unsteady(module)


def why_altered(module: nn.Module, trusts_its_class: bool = False) -> Reason | None:
    """Why the module's own forward may not be the one that our rewrite was written from."""
    cls = type(module)
    if not (trusts_its_class or (is_from_library(cls.forward) and is_from_library(cls.__call__))):
        return Reason(f"is a {cls.__name__} with code of its own")
    if cls.__module__.startswith("peft") and not lora.is_lora(module):
        return Reason(f"is an adapter of the class {cls.__module__}.{cls.__name__}")
    for weight in module._parameters.values():
        if not (weight is None or is_plain_tensor(weight) or isinstance(weight, HostWeight)):
            return Reason("has quantized or wrapped weights")
    for name, value in vars(module).items():
        if name != "forward" and callable(value) and hasattr(cls, name) and not isinstance(value, Patch):
            return Reason(f"has a replaced {name}")
    return None


def why_unsteady(module: nn.Module, heeds_hooks: bool = True) -> Reason | None:
    if heeds_hooks and (module._forward_hooks or module._forward_pre_hooks):
        return Reason("has a hook", Code.HOOKED)
    if is_wrapped(module):
        return Reason("has an offloading or other hook") if has_library_hook(module) else REPLACED
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return Reason("drops out at random in training mode")
    return None


def is_from_library(function: Any) -> bool:
    # By file, since `functools.wraps` copies every name that a function carries.
    return _is_library_file(getattr(getattr(function, "__code__", None), "co_filename", ""))


@cache
def _is_library_file(file: str) -> bool:
    packages = (sys.modules.get(name) for name in ("torch", "diffusers", "peft", "transformers"))
    return any(package and file.startswith(os.path.join(package.__path__[0], "")) for package in packages)
