"""Quantize a model as its options ask, and say what has come of that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from surestep.models import spec_for
from surestep.models.quantizable import chosen_layers, modulation_layers
from surestep.ops import FP8, INT8, Format
from surestep.ops.backend import DTYPES
from surestep.ops.fp8 import has_fp8_matmuls, has_scaled_mm
from surestep.ops.int8 import has_int8_matmuls
from surestep.runtime.options import Options, Quantize
from surestep.runtime.stats import Stats
from surestep.utils.hooks import has_library_hook, moves_weights
from surestep.weights import quantize
from surestep.weights.channels_last import is_plain_tensor
from surestep.weights.tensor import QuantizedWeight


def settle(model: nn.Module, options: Options) -> int:
    """Quantize the layers that `options` ask for, and no others. Returns their number."""
    wanted = _formats(model, options) if options.quantize and not why_not(model) else {}
    quantize.quantize_only(model, wanted)
    return len(wanted)


def _formats(model: nn.Module, options: Options) -> dict[nn.Module, Format]:
    formats, modulations = {}, set(modulation_layers(model))
    for layer in chosen_layers(model, options.ignored):
        # A modulation's error shifts every token alike, and INT8's is a third of FP8's.
        chosen = INT8 if layer in modulations else _format_for(options, layer.weight.device)
        if chosen is FP8 or type(layer) is nn.Linear:  # No convolution runs in INT8.
            formats[layer] = chosen
    return formats


def _format_for(options: Options, device: torch.device) -> Format:
    """A model that still waits on the host is bound for the current GPU."""
    if options.quantize != "auto":
        return FP8 if options.quantize == "fp8" else INT8
    if device.type == "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return FP8 if has_scaled_mm(device) else INT8


def why_none(model: nn.Module) -> str:
    """Why `settle` has found nothing to quantize."""
    if obstacle := why_not(model):
        return f"cannot be quantized: {obstacle}"
    weights = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
    if not all(is_plain_tensor(weight) and weight.dtype in DTYPES for weight in weights):
        return "has weights that are quantized already"
    if spec_for(model).role == "text_encoder":
        return "is ignored, or has less than a billion weights"
    return "has no transformer block that is accelerated"


def why_not(model: nn.Module) -> str | None:
    layers = (module for module in model.modules() if module is not model)
    if any(has_library_hook(layer) and moves_weights(layer) for layer in layers):
        return "its layers are offloaded or cast one by one"
    return None


def matmul_formats(
    weights: Sequence[QuantizedWeight], device: torch.device, dtype: torch.dtype
) -> tuple[Format, ...]:
    """Those in which the device can multiply, if the model has any quantized weights."""
    tests = ((FP8, has_fp8_matmuls), (INT8, has_int8_matmuls))
    return tuple(each for each, has_matmuls in tests if weights and has_matmuls(device, dtype))


def fast_formats(model: nn.Module, options: Options, device: torch.device) -> list[Quantize]:
    """Those in which the device would multiply this model's weights."""
    if why_not(model) or not (layers := chosen_layers(model, options.ignored)):
        return []
    tests: dict[Quantize, Any] = {"fp8": has_fp8_matmuls, "int8": has_int8_matmuls}
    return [name for name, has_matmuls in tests.items() if has_matmuls(device, layers[0].weight.dtype)]


def notes(model: nn.Module, options: Options, stats: Stats) -> Iterator[str]:
    """For the report."""
    counts = Counter(filter(None, map(quantize.format_of, model.modules())))
    for stored, count in counts.most_common():
        is_multiplied = stored in stats.matmul_formats
        how = f"multiplied in {stored.name}" if is_multiplied else "dequantized for each matmul"
        yield f"{count} weights are stored in {stored.name}" + (f", and {how}" if stats.fast_calls else "")
    if not counts and options.quantize and (obstacle := why_not(model)):
        yield f"not quantized: {obstacle}"
