"""PEFT's LoRA layers, with their strengths as tensors so that one graph serves every strength."""

import sys
from typing import Any

from torch import Tensor, nn

from surestep.blocks.call import Call, Rewrite, refuse_extras


def is_lora(layer: nn.Module) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")  # PEFT is optional, and slow to import.
    return lora is not None and type(layer) in (lora.Linear, lora.Conv2d)


def why_unusual(layer: Any) -> str | None:
    if getattr(layer, "lora_variant", None) or any(layer.use_dora.values()):
        return "is a variant of LoRA"
    if layer.disable_adapters and layer.merged:
        return "is about to unmerge its LoRA"
    return None


def _forward(call: Call, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refuse_extras(args, kwargs)
    out = layer.base_layer(x)
    if layer.disable_adapters or layer.merged:
        return out
    dtype = out.dtype
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up = layer.lora_A[name], layer.lora_B[name]
            term = up(down(layer.lora_dropout[name](x.to(down.weight.dtype))))
            scale = call.scale((layer, name), layer.scaling[name])
            out = out.addcmul(term, scale) if isinstance(scale, Tensor) else out.add(term, alpha=scale)
    return out.to(dtype)


REWRITE = Rewrite(_forward)
