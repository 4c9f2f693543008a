"""Which of a model's layers are worth quantizing."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from surestep.models.registry import spec_for
from surestep.models.stacks import repeated_blocks
from surestep.utils.names import is_within
from surestep.utils.torch_private import is_compiled_in_place
from surestep.weights.quantize import can_quantize

# Within a transformer's block.
_MODULATION = re.compile(r"norm|mod(ulation|\b|_)|ada_?ln", re.IGNORECASE)
# Weights in its blocks. A smaller one, such as CLIP, would give back little VRAM.
LARGE_TEXT_ENCODER = 10**9
# A layer with this many inputs for each output is a router or a gate: small, and quick to flip a choice.
_NARROW = 16


def chosen_layers(model: nn.Module, ignored: tuple[str, ...]) -> list[Any]:
    spec = spec_for(model)
    if spec.executor == "rewritten":
        named = {*spec.quantizable_layers(model), *modulation_layers(model)}
    else:
        linears = [layer for block in repeated_blocks(model) for _, layer in _linears_in(block)]
        named = {layer for layer in linears if _NARROW * layer.out_features > layer.in_features}
        size = sum(layer.in_features * layer.out_features for layer in linears)
        if spec.role == "text_encoder" and size < LARGE_TEXT_ENCODER:
            return []
    # The user's own compiling could not trace a quantized weight.
    ignored += tuple(name for name, module in model.named_modules() if name and is_compiled_in_place(module))
    owners = Counter(id(weight) for module in model.modules() for weight in module._parameters.values())
    return [
        layer
        for name, layer in model.named_modules()
        if layer in named and can_quantize(layer) and owners[id(layer.weight)] == 1
        if not is_within(name, ignored)
    ]


def modulation_layers(model: nn.Module) -> Iterator[nn.Module]:
    spec = spec_for(model)
    for block in repeated_blocks(model) if spec.executor == "compiled" else _rewritten_blocks(model):
        yield from (layer for name, layer in _linears_in(block) if _MODULATION.search(name))


def _rewritten_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """A transformer's, whose rewrites take quantized weights."""
    spec = spec_for(model)
    for block in model.modules() if spec.is_transformer else ():
        if (rewrite := spec.rewrites.get(type(block))) and rewrite.quantizes:
            yield block


def _linears_in(block: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """With their names. An adapter's own matrices are left out."""
    for name, layer in block.named_modules():
        if type(layer) is nn.Linear and ".lora_" not in name:
            yield name, layer
