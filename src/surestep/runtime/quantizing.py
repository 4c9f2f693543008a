"""Which of a model's layers `fp8=True` quantizes, and why there may be none."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from surestep.models import spec_for
from surestep.ops import FP8, Format
from surestep.ops.backend import DTYPES
from surestep.ops.fp8 import has_fp8_matmuls
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils.hooks import has_library_hook, moves_weights
from surestep.utils.names import is_within
from surestep.weights import quantize
from surestep.weights.channels_last import is_plain_tensor
from surestep.weights.tensor import QuantizedWeight


def settle(model: nn.Module, options: Options) -> int:
    """Quantize the layers that `options` ask for, and no others. Returns their number."""
    wanted = set(chosen_layers(model, options.ignored)) if options.quantize and not why_not(model) else set()
    quantize.quantize_only(model, wanted)
    return len(wanted)


def chosen_layers(model: nn.Module, ignored: tuple[str, ...]) -> list[nn.Module]:
    named = set(spec_for(model).quantizable_layers(model))
    return [
        layer
        for name, layer in model.named_modules()
        if layer in named and quantize.can_quantize(layer) and not is_within(name, ignored)
    ]


def why_none(model: nn.Module) -> str:
    """Why `settle` has found nothing to quantize."""
    if not spec_for(model).rewrites:
        return f"is a {type(model).__name__}, and only rewritten models can be quantized"
    if obstacle := why_not(model):
        return f"cannot be quantized: {obstacle}"
    weights = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
    if not all(is_plain_tensor(weight) and weight.dtype in DTYPES for weight in weights):
        return "has weights that are quantized already"
    return "has no transformer block that is accelerated"


def why_not(model: nn.Module) -> str | None:
    layers = (module for module in model.modules() if module is not model)
    if any(has_library_hook(layer) and moves_weights(layer) for layer in layers):
        return "its layers are offloaded or cast one by one"
    return None


def matmul_format(
    weights: Sequence[QuantizedWeight], device: torch.device, dtype: torch.dtype
) -> Format | None:
    """That of a model's quantized weights, if the device can multiply in it."""
    return FP8 if weights and has_fp8_matmuls(device, dtype) else None


def notes(model: nn.Module, options: Options, stats: Stats) -> Iterator[str]:
    """For the report."""
    if count := sum(map(quantize.is_quantized, model.modules())):
        how = "multiplied in FP8" if stats.matmul_format else "dequantized for each matmul"
        yield f"{count} weights are stored in FP8" + (f", and {how}" if stats.fast_calls else "")
    elif options.quantize and (obstacle := why_not(model)):
        yield f"no FP8: {obstacle}"
