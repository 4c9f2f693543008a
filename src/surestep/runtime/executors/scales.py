"""The strengths of LoRAs and IP-Adapters, mirrored in one tensor so that sweeping them needs no new graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from surestep.blocks.call import ScaleKey
from surestep.blocks.strengths import strength_attribute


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
