"""Lay weights out as the rewrites read them fastest. Any other layout is still right, only slower."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surestep.blocks.dit.attention import PROCESSORS
from surestep.blocks.lora import is_lora
from surestep.models import rewrites
from surestep.runtime.guards.opaque import ATTENTION, is_plain_tensor
from surestep.utils import torch_private
from surestep.weights import channels_last, tensor
from surestep.weights.packing import joint_layers, pack, packed, unpack
from surestep.weights.tensor import QuantizedWeight

_CONVOLUTIONS = {nn.Conv2d, nn.Conv3d, *rewrites.CONVOLUTIONS}


def arrange(modules: Iterable[Any], convolutions: bool = True) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            if convolutions and type(module) in _CONVOLUTIONS and _may_move(module.weight):
                channels_last.make_channels_last(module.weight)
            for weights in _joint_weights(module, joins_biases=_is_in_a_dit(module)):
                if type(weights[0]) is QuantizedWeight:
                    tensor.join(weights)
                elif packed(weights) is None and all(map(_may_move, weights)):
                    pack(weights)


def disarrange(modules: Iterable[Any]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            channels_last.make_contiguous(module._parameters.get("weight"))
            for weights in _joint_weights(module, joins_biases=True):
                if is_plain_tensor(weights[0]):
                    unpack(weights)


def migrate(modules: Iterable[Any]) -> None:
    """Pickles up to format 4 hold channels-last weights in plain parameters, marked by a hook."""
    for module in modules:
        hooks = module._state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _make_contiguous]:
            _make_contiguous(module)
            del hooks[key]


def _is_in_a_dit(module: Any) -> bool:
    return isinstance(module, ATTENTION) and type(module.processor) in PROCESSORS


def _joint_weights(module: Any, joins_biases: bool) -> Iterator[list[Any]]:
    """Of each group of layers that one matmul can serve."""
    if not isinstance(module, ATTENTION):
        return
    for is_added in (False, True):
        group: Any = joint_layers(module, is_added)
        layers = [layer.base_layer if is_lora(layer) else layer for layer in group]
        if all(type(layer) is nn.Linear and (joins_biases or layer.bias is None) for layer in layers):
            weights = [layer.weight for layer in layers]
            is_known = all(map(is_plain_tensor, weights)) or set(map(type, weights)) == {QuantizedWeight}
            if is_known and len({(w.shape, w.dtype, w.device) for w in weights}) == 1:
                yield weights


def _make_contiguous(conv: Any, *_: Any) -> None:
    """Those pickles name it, as their hook before `state_dict`."""
    with torch.inference_mode(False):
        conv.weight.data = conv.weight.data.contiguous()


def _may_move(weight: Tensor) -> bool:
    """Whether nothing else points into the weight's storage: a write through a view must not get lost."""
    if type(weight) is not nn.Parameter or weight.is_inference() or weight.is_meta:
        return False
    return not (weight.is_cpu and weight.is_shared()) and not torch_private.may_be_shared(weight)
