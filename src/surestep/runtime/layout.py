"""Lay weights out as the rewrites read them fastest. Any other layout is still right, only slower."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surestep.blocks import causal
from surestep.blocks.dit.attention import PROCESSORS
from surestep.blocks.lora import is_lora
from surestep.blocks.packing import joint_layers, pack, packed, unpack
from surestep.ops import held_weights
from surestep.ops.held_weights import HeldWeight
from surestep.runtime.foreign import ATTENTION, is_plain_tensor

_FORMATS: dict[type, torch.memory_format] = {nn.Conv2d: torch.channels_last}
_FORMATS |= dict.fromkeys((nn.Conv3d, *causal.CONVOLUTIONS), torch.channels_last_3d)


def arrange(modules: Iterable[Any]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            if type(module) in _FORMATS:
                _make_channels_last(module)
            for weights in _joint_weights(module, joins_biases=_is_in_a_dit(module)):
                if type(weights[0]) is HeldWeight:
                    held_weights.join(weights)
                elif packed(weights) is None and all(map(_may_move, weights)):
                    pack(weights)


def disarrange(modules: Iterable[Any]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            if _make_contiguous in module._state_dict_pre_hooks.values():
                _make_contiguous(module)
                hooks = module._state_dict_pre_hooks
                for key in [key for key, hook in hooks.items() if hook is _make_contiguous]:
                    del hooks[key]
            for weights in _joint_weights(module, joins_biases=True):
                if is_plain_tensor(weights[0]):
                    unpack(weights)


def _is_in_a_dit(module: Any) -> bool:
    return isinstance(module, ATTENTION) and type(module.processor) in PROCESSORS


def _joint_weights(module: Any, joins_biases: bool) -> Iterator[list[Any]]:
    """Of each group of layers that one product can serve."""
    if not isinstance(module, ATTENTION):
        return
    for is_added in (False, True):
        group: Any = joint_layers(module, is_added)
        layers = [layer.base_layer if is_lora(layer) else layer for layer in group]
        if all(type(layer) is nn.Linear and (joins_biases or layer.bias is None) for layer in layers):
            weights = [layer.weight for layer in layers]
            is_known = all(map(is_plain_tensor, weights)) or set(map(type, weights)) == {HeldWeight}
            if is_known and len({(w.shape, w.dtype, w.device) for w in weights}) == 1:
                yield weights


def _make_channels_last(conv: Any) -> None:
    weight, memory_format = conv.weight, _FORMATS[type(conv)]
    if weight.is_contiguous() and _may_move(weight) and not weight.is_contiguous(memory_format=memory_format):
        weight.data = weight.data.contiguous(memory_format=memory_format)
        if weight.is_cuda:  # Back into the block just freed, or the allocator is left full of holes.
            weight.data = weight.data.clone()
        if _make_contiguous not in conv._state_dict_pre_hooks.values():
            conv.register_state_dict_pre_hook(_make_contiguous)


def _make_contiguous(conv: Any, *_: Any) -> None:
    """safetensors saves only contiguous tensors. The next call lays the weight out again."""
    with torch.inference_mode(False):
        conv.weight.data = conv.weight.data.contiguous()


def _may_move(weight: Tensor) -> bool:
    """Whether nothing else points into the weight's storage: a write through a view must not get lost."""
    if type(weight) is not nn.Parameter or weight.is_inference() or weight.is_meta:
        return False
    if weight.is_cpu and weight.is_shared():
        return False
    storage = weight.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # the weight and `storage`
