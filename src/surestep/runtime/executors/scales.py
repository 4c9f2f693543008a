"""The strengths of LoRAs and IP-Adapters, mirrored in one tensor so that sweeping them needs no new graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.utils import USE_PEFT_BACKEND, scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn

from surestep.blocks.call import ScaleKey
from surestep.blocks.strengths import strength_attribute
from surestep.models import ModelSpec
from surestep.runtime.dispatch import Invocation
from surestep.utils.signatures import argument_names, by_name
from surestep.utils.support import has_diffusers


@contextmanager
def lora_scale_applied(model: nn.Module, spec: ModelSpec, call: Invocation) -> Iterator[Invocation]:
    """Do what the model's forward does with a LoRA scale, but around it, where `Scales` sees the result."""
    name = spec.lora_scale_arg if spec.has_stock_forward(model) and not call.is_replaced else None
    if name is not None and not has_diffusers("0.42"):
        name, call = _as_older_forward_reads(model, name, call)
    extras = call.kwargs.get(name or "")
    if name is None or not (USE_PEFT_BACKEND and isinstance(extras, dict) and "scale" in extras):
        yield call
        return
    extras = dict(extras)
    scale = extras.pop("scale")
    scale_lora_layers(model, scale)
    try:
        yield call._replace(kwargs=call.kwargs | {name: extras})
    finally:
        unscale_lora_layers(model, scale)


def _as_older_forward_reads(model: nn.Module, name: str, call: Invocation) -> tuple[str | None, Invocation]:
    """Some apply no scale at all. One that applies it without a decorator also takes it by position."""
    forward = type(model).forward
    if not _scales_loras(forward):
        return None, call
    if not hasattr(forward, "__wrapped__") and name in argument_names(model)[: len(call.args)]:
        call = call._replace(args=(), kwargs=by_name(model, call.args, call.kwargs))
    return name, call


def _scales_loras(function: Any) -> bool:
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    inner = getattr(function, "__wrapped__", None)
    return "scale_lora_layers" in names or (inner is not None and _scales_loras(inner))


class Scales:
    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self._holders = [(module, name) for module in modules if (name := strength_attribute(module))]
        keys = [(module, key) for module, name in self._holders for key in _keys(getattr(module, name))]
        self._values: list[Any] = [0.0] * len(keys)
        with torch.inference_mode(False):
            self._mirror = torch.zeros(len(keys), dtype=torch.float32, device=device)
            self.tensors: dict[ScaleKey, Tensor] = dict(zip(keys, self._mirror.unbind(), strict=True))

    def refresh(self) -> bool:
        """Copy the present strengths. False if they are no longer one number for each slot."""
        values: list[Any] = []
        for module, name in self._holders:
            strengths = getattr(module, name)
            values += (
                strengths.values()
                if isinstance(strengths, dict)
                else strengths
                if isinstance(strengths, list)
                else [None]
            )
        if len(values) != len(self._values) or not all(isinstance(value, int | float) for value in values):
            return False
        if values != self._values:
            self._values = [None] * len(values)  # Until the copy is known to have happened.
            self._mirror.copy_(torch.tensor(values, dtype=torch.float32, device="cpu"))
            self._values = values
        return True


def _keys(strengths: Any) -> Iterable[Any]:
    return (
        strengths
        if isinstance(strengths, dict)
        else range(len(strengths))
        if isinstance(strengths, list)
        else ()
    )
