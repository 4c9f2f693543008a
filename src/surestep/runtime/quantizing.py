"""Which of a model's layers `fp8=True` quantizes, and why there may be none."""

from torch import nn

from surestep.models import spec_for
from surestep.ops.backend import DTYPES
from surestep.runtime.options import Options
from surestep.utils.hooks import has_library_hook, moves_weights
from surestep.utils.names import is_within
from surestep.weights import quantize
from surestep.weights.channels_last import is_plain_tensor


def settle(model: nn.Module, options: Options) -> int:
    """Quantize the layers that `options` ask for, and no others. Returns their number."""
    wanted = set(chosen_layers(model, options.ignored)) if options.fp8 and not why_not(model) else set()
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
