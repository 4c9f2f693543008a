"""The strengths of LoRAs and IP-Adapters, mirrored in one tensor so that sweeping them needs no new graph."""

from collections.abc import Iterable
from typing import Any

import torch
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from torch import Tensor, nn

from surestep.blocks import lora
from surestep.blocks.call import ScaleKey


def attribute_of(module: nn.Module) -> str | None:
    """The attribute in which an adapter keeps its strengths."""
    if lora.is_lora(module):
        return "scaling"
    return "scale" if type(module) is IPAdapterAttnProcessor2_0 else None


class Scales:
    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self._holders = [(module, name) for module in modules if (name := attribute_of(module))]
        keys = [(module, key) for module, name in self._holders for key in _keys(getattr(module, name))]
        self._values: list[Any] = [0.0] * len(keys)
        with torch.inference_mode(False):
            self._mirror = torch.zeros(len(keys), dtype=torch.float32, device=device)
            self.tensors: dict[ScaleKey, Tensor] = dict(zip(keys, self._mirror.unbind(), strict=True))

    def refresh(self) -> bool:
        """Copy the present strengths. False if they are no longer one number for each slot."""
        values: list[Any] = []
        for module, name in self._holders:
            held = getattr(module, name)
            values += held.values() if isinstance(held, dict) else held if isinstance(held, list) else [None]
        if len(values) != len(self._values) or not all(isinstance(value, int | float) for value in values):
            return False
        if values != self._values:
            self._values = [None] * len(values)  # Until the copy is known to have happened.
            self._mirror.copy_(torch.tensor(values, dtype=torch.float32, device="cpu"))
            self._values = values
        return True


def _keys(held: Any) -> Iterable[Any]:
    return held if isinstance(held, dict) else range(len(held)) if isinstance(held, list) else ()
