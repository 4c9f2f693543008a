"""A tiny model's class and settings, with inputs of any size for it."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import diffusers
import torch
from seeding import seeded, vary_gammas

from surestep.utils.arguments import map_tensors, tensors_in
from surestep.utils.support import OLDEST_DIFFUSERS


def ltx2_class(name):
    """Older releases keep LTX-2's lesser models beside its pipelines."""
    return getattr(diffusers, name, None) or getattr(import_module("diffusers.pipelines.ltx2"), name)


class Case(NamedTuple):
    cls: type
    settings: dict
    inputs: Callable
    method: str = "__call__"
    # The first release of diffusers that has the class, its settings and its rewrites.
    oldest: str = OLDEST_DIFFUSERS

    def build(self, device="cpu", dtype=torch.float32):
        return torch.nn.Module.to(vary_gammas(seeded(self.cls, **self.settings)), device, dtype)

    def run(self, model, size=(2, 8, 12), **changes):
        """All outputs in one vector."""
        weight = next(model.parameters())

        def place(tensor):
            return tensor.to(
                weight.device, weight.dtype if tensor.dim() and tensor.is_floating_point() else None
            )

        output = getattr(model, self.method)(**map_tensors(place, self.inputs(*size) | changes))
        if hasattr(output, "latent_dist"):
            output = output.latent_dist.parameters
        return torch.cat([tensor.flatten() for tensor in tensors_in(output)])
