"""Change layers' weights to 8 bits, and back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surestep.ops import Format
from surestep.ops.backend import DTYPES
from surestep.utils.interrupts import uninterrupted
from surestep.weights.channels_last import is_plain_tensor
from surestep.weights.host import HostWeight
from surestep.weights.tensor import QuantizedWeight, Stored


def can_quantize(layer: Any) -> bool:
    if type(layer) not in (nn.Linear, nn.Conv2d, nn.Conv3d):
        return False
    weight = layer.weight
    is_ours = is_plain_tensor(weight) or isinstance(weight, QuantizedWeight)
    return is_ours and weight.dtype in DTYPES and not weight.is_meta


def quantize_only(model: nn.Module, wanted: Mapping[nn.Module, Format]) -> None:
    """All of the model's other layers get their exact weights back."""
    with torch.inference_mode(False), torch.no_grad():
        for layer in model.modules():
            if layer in wanted and format_of(layer) is not wanted[layer]:
                _quantize(layer, wanted[layer])
            elif layer not in wanted and (is_quantized(layer) or _has_hook(layer)):
                _release(layer)


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer._parameters.get("weight"), QuantizedWeight)


def format_of(layer: Any) -> Format | None:
    return layer.weight.stored.format if is_quantized(layer) else None


def _quantize(layer: Any, weight_format: Format) -> None:
    weight = layer.weight
    stored = Stored(weight.stored.original if is_quantized(layer) else weight, weight.device, weight_format)
    add_state_dict_hook(layer)
    _replace_weight(layer, QuantizedWeight.parameter(stored, weight.requires_grad))


def _release(layer: Any) -> None:
    if isinstance(weight := layer._parameters.get("weight"), QuantizedWeight):
        _replace_weight(layer, nn.Parameter(weight.stored.exact(), weight.requires_grad))
    remove_state_dict_hook(layer)


def add_state_dict_hook(layer: nn.Module) -> None:
    if not _has_hook(layer):
        layer.register_state_dict_post_hook(_give_original)


def remove_state_dict_hook(layer: nn.Module) -> None:
    """Unless one of its weights still needs it."""
    if not any(isinstance(weight, HostWeight) for weight in layer._parameters.values()):
        for key in [key for key, hook in layer._state_dict_hooks.items() if hook is _give_original]:
            del layer._state_dict_hooks[key]


def _replace_weight(layer: Any, new: Tensor) -> None:
    """As the same object where PyTorch allows that: offloading and optimizers keep lists of them."""
    with uninterrupted():  # The swap has several steps.
        try:
            torch.utils.swap_tensors(layer.weight, new)
        except RuntimeError:
            layer.weight = new


def _has_hook(layer: nn.Module) -> bool:
    return _give_original in layer._state_dict_hooks.values()


def _give_original(layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Saving needs a tensor with a storage, and the GPU may have no room for it."""
    for name, weight in layer._parameters.items():
        entry = state.get(prefix + name)
        if isinstance(entry, HostWeight) and entry is not weight:
            state[prefix + name] = entry.stored.hand_out()
