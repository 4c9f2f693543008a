"""Do what a model's forward does with a LoRA scale, but around it, where `Scales` sees the result."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffusers.utils import USE_PEFT_BACKEND, scale_lora_layers, unscale_lora_layers
from torch import nn

from surestep.models import ModelSpec
from surestep.runtime.dispatch import Invocation
from surestep.utils.signatures import argument_names, by_name
from surestep.utils.support import has_diffusers


@contextmanager
def lora_scale_applied(model: nn.Module, spec: ModelSpec, call: Invocation) -> Iterator[Invocation]:
    name = spec.lora_scale_arg if spec.has_stock_forward(model) and not call.is_replaced else None
    # This comes before a graph's replay, while the GPU waits.
    is_positional = name in argument_names(model)[: len(call.args)]
    is_given = name and (is_positional or call.kwargs.get(name) is not None)
    if not (name and is_given and USE_PEFT_BACKEND and applies_lora_scale(type(model))):
        yield call
        return
    # diffusers 0.36 has no decorator for it. Its forwards also take the argument by position.
    is_inline = _scales(inspect.unwrap(type(model).forward))
    if is_inline and is_positional:
        call = call._replace(args=(), kwargs=by_name(model, call.args, call.kwargs))
    extras = call.kwargs.get(name)
    if not (isinstance(extras, dict) and "scale" in extras):
        yield call
        return
    extras = dict(extras)
    scale = extras.pop("scale")
    scaled, late = [model], []
    if is_inline and spec.before_lora_scale:
        children = dict(model.named_children())
        late = [children.pop(child) for child in spec.before_lora_scale if child in children]
        scaled = list(children.values())
    scale_lora_layers(nn.ModuleList(scaled), scale)
    try:
        yield call._replace(kwargs=call.kwargs | {name: extras})
    finally:
        # The forward unscales them too, and after a scale of 0 that resets their strengths.
        if late:
            scale_lora_layers(nn.ModuleList(late), scale)
        unscale_lora_layers(model, scale)


def applies_lora_scale(cls: Any) -> bool:
    """Not those of ControlNet and AnimateDiff before diffusers 0.37, or Z-Image's before 0.42."""
    return has_diffusers("0.42") or _scales(inspect.unwrap(cls.forward, stop=_scales))


def _scales(function: Any) -> bool:
    return "scale_lora_layers" in getattr(getattr(function, "__code__", None), "co_names", ())
