"""PEFT's LoRA layers, with their strengths as tensors so that one graph serves every strength."""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Rewrite, refuse_extras
from surestep.utils.reasons import Reason


class Projection(NamedTuple):
    """A linear layer, and for each LoRA around it the two matrices and the strength."""

    weight: Tensor
    bias: Tensor | None
    terms: tuple[tuple[Tensor, Tensor, Tensor | float], ...] = ()

    def add_terms(self, out: Tensor, x: Tensor) -> Tensor:
        """In place, to the matmul of `x` and the weight."""
        for down, up, scale in self.terms:
            ops.add_linear(out.view(-1, len(up)), ops.linear(x, down).mul_(scale).view(-1, len(down)), up)
        return out


def projection(call: Call, layer: Any) -> Projection | None:
    """Of a plain linear layer, or of one within plain LoRAs of its own dtype."""
    if weights := call.weights(layer, nn.Linear):
        return Projection(*weights)
    if not (call.trusted and is_lora(layer) and (weights := call.weights(layer.base_layer, nn.Linear))):
        return None
    terms = []
    for name in _applied_adapters(layer):
        down, up = (call.weights(side[name], nn.Linear) for side in (layer.lora_A, layer.lora_B))
        # In a trusted call no dropout is at work.
        if not (down and up and type(layer.lora_dropout[name]) in (nn.Identity, nn.Dropout)):
            return None
        if down[1] is not None or up[1] is not None or not down[0].dtype == up[0].dtype == weights[0].dtype:
            return None
        terms.append((down[0], up[0], call.scale((layer, name), layer.scaling[name])))
    return Projection(*weights, tuple(terms))


def is_lora(layer: nn.Module) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")  # PEFT is optional, and slow to import.
    return lora is not None and type(layer) in (lora.Linear, lora.Conv2d)


def base_of(layer: Any) -> Any:
    return layer.base_layer if is_lora(layer) else layer


def why_unusual(layer: Any) -> Reason | None:
    if getattr(layer, "lora_variant", None) or any(layer.use_dora.values()):
        return Reason("is a variant of LoRA")
    if layer.disable_adapters and layer.merged:
        return Reason("is about to unmerge its LoRA")
    return None


def _forward(call: Call, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refuse_extras(args, kwargs)
    out = layer.base_layer(x)
    dtype = out.dtype
    for name in _applied_adapters(layer):
        down, up = layer.lora_A[name], layer.lora_B[name]
        term = up(down(layer.lora_dropout[name](x.to(down.weight.dtype))))
        scale = call.scale((layer, name), layer.scaling[name])
        out = out.addcmul(term, scale) if isinstance(scale, Tensor) else out.add(term, alpha=scale)
    return out.to(dtype)


def _applied_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


REWRITE = Rewrite(_forward)
