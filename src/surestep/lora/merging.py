"""Write adapters into weights. A weight is always made anew from its original, so nothing drifts."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from surestep.errors import SurestepError
from surestep.lora.reading import Factors
from surestep.ops.held_weights import HeldWeight

_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}


@dataclass
class Adapted:
    """One layer's adapters. It has its weight's `original` and `checksum` only while some are merged."""

    factors: dict[str, Factors] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    original: Any = None
    checksum: Any = None
    keeps_on_cpu: bool = False

    def add(self, name: str, factors: Factors, layer: Any, on_cpu: bool) -> None:
        self.keeps_on_cpu = on_cpu
        down, up = (factor.detach().to(self.home(layer.weight), copy=True) for factor in factors[:2])
        self.factors[name] = factors._replace(down=down, up=up)

    def home(self, weight: Tensor) -> torch.device:
        is_away = self.keeps_on_cpu or weight.is_meta or type(weight) is HeldWeight
        return torch.device("cpu") if is_away else weight.device

    def merged(self, scales: Mapping[str, float], device: torch.device) -> Tensor:
        """In fp32, so that any number of adapters is rounded once."""
        total = self.original.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        for name, (down, up, gain, _) in self.factors.items():
            if scales.get(name):
                left, right = up.to(device, torch.float32), down.to(device, torch.float32)
                total.view(len(total), -1).addmm_(left, right, alpha=gain * scales[name])
        return total


def require_mergeable(layers: Mapping[Any, Adapted], modules: Iterable[Any]) -> None:
    """Where a model reads a copy of a weight, merging would change nothing."""
    for layer in layers:
        if layer.weight.is_meta:
            raise SurestepError("LoRAs cannot be merged under sequential offloading; model offloading works")
        if type(layer.weight) not in (Tensor, nn.Parameter, HeldWeight) or layer.weight.dtype not in _BITS:
            raise SurestepError("LoRAs can be merged only into plain fp16, bf16 or fp32 weights")
    for module in modules:
        attributes = vars(module)
        if type(attributes.get("processor")).__name__.startswith("Fused") and _holds_any(module, layers):
            raise SurestepError(
                "LoRAs cannot be merged into fused projections: call unfuse_qkv_projections()"
            )
        if "group_offloading" in getattr(attributes.get("_diffusers_hook"), "hooks", ()) and _holds_any(
            module, layers
        ):
            raise SurestepError("LoRAs cannot be merged under group offloading; model offloading works")


@torch.inference_mode()
def merge(layers: Mapping[Any, Adapted], scales: Mapping[str, float]) -> None:
    """In place, so that graphs and views of the weights stay valid."""
    _follow_changes({layer: own for layer, own in layers.items() if own.scales})
    # All copies first: running out of memory then leaves every weight as it was.
    originals = {
        layer: layer.weight.detach().to(own.home(layer.weight), copy=True)
        for layer, own in layers.items()
        if not own.scales
    }
    for layer, own in layers.items():
        weight, own.original = layer.weight, originals.pop(layer, own.original)
        wanted = {name: scales[name] for name in own.factors if name in scales}
        weight.copy_(own.merged(wanted, weight.device) if wanted else own.original)
        own.scales = wanted
        own.original, own.checksum = (own.original, _checksum(weight)) if wanted else (None, None)


def _follow_changes(layers: Mapping[Any, Adapted]) -> None:
    """Otherwise a switch would bring back the checkpoint that a user has since replaced."""
    if not layers:
        return
    device = next(iter(layers)).weight.device
    pairs = [(own.checksum.to(device), _checksum(layer.weight).to(device)) for layer, own in layers.items()]
    then, now = (torch.stack(sums) for sums in zip(*pairs, strict=True))
    replaced = 0
    for (layer, own), is_same in zip(layers.items(), (then == now).tolist(), strict=True):
        weight = layer.weight
        if is_same and weight.dtype == own.original.dtype:
            continue
        ours = own.merged(own.scales, own.checksum.device).to(own.original.dtype).to(weight.device)
        via = next(
            (dtype for dtype in (weight.dtype, *_BITS) if weight.equal(ours.to(dtype).to(weight.dtype))), None
        )
        if via is None:
            own.scales, own.original, own.checksum = {}, None, None
            replaced += 1
        else:  # It was only cast.
            own.original = own.original.to(via).to(weight.dtype)
    if replaced:
        warnings.warn(
            f"surestep: {replaced} weights changed while LoRAs were merged into them. They count as the new "
            "originals, so deactivate the LoRAs before a change that builds on the old values",
            stacklevel=5,
        )


def _checksum(weight: Tensor) -> Tensor:
    """Of the bits, whatever their layout. A write through `.data` leaves no other trace."""
    return weight.detach().view(_BITS[weight.dtype]).sum(dtype=torch.int32)


def _holds_any(module: nn.Module, layers: Mapping[Any, Adapted]) -> bool:
    return any(inner in layers for inner in module.modules())
