"""Lay weights out as the rewrites read them fastest. Any other layout is still right, only slower."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from surestep.utils import torch_private
from surestep.weights import channels_last, tensor
from surestep.weights.channels_last import is_plain_tensor
from surestep.weights.packing import pack, packed, unpack
from surestep.weights.tensor import QuantizedWeight

# Linear layers that one matmul can serve.
Groups = Iterable[Sequence[Any]]


def arrange(modules: Iterable[Any], groups: Groups) -> None:
    """Store the weights of the convolutions among `modules` channels-last, and pack each group's."""
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            if isinstance(module, nn.Conv2d | nn.Conv3d) and _may_move(module._parameters.get("weight")):
                channels_last.make_channels_last(module.weight)
        for weights in _joint_weights(groups):
            if type(weights[0]) is QuantizedWeight:
                if not any(weight.stored.is_offloaded for weight in weights):
                    tensor.join(weights)
            elif packed(weights) is None and all(map(_may_move, weights)):
                pack(weights)


def disarrange(modules: Iterable[Any], groups: Groups) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for module in modules:
            channels_last.make_contiguous(module._parameters.get("weight"))
        for weights in _joint_weights(groups):
            if is_plain_tensor(weights[0]):
                unpack(weights)


def migrate(modules: Iterable[Any]) -> None:
    """Pickles up to format 4 hold channels-last weights in plain parameters, marked by a hook."""
    for module in modules:
        hooks = module._state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _make_contiguous]:
            _make_contiguous(module)
            del hooks[key]


def _joint_weights(groups: Groups) -> Iterator[list[Any]]:
    for group in groups:
        weights = [layer.weight for layer in group]
        is_known = all(map(is_plain_tensor, weights)) or set(map(type, weights)) == {QuantizedWeight}
        if is_known and len({(w.shape, w.dtype, w.device) for w in weights}) == 1:
            yield weights


def _make_contiguous(conv: Any, *_: Any) -> None:
    """Those pickles name it, as their hook before `state_dict`."""
    with torch.inference_mode(False):
        conv.weight.data = conv.weight.data.contiguous()


def _may_move(weight: Any) -> bool:
    """Whether nothing else points into the weight's storage: a write through a view must not get lost."""
    if type(weight) is not nn.Parameter or weight.is_inference() or weight.is_meta:
        return False
    return not (weight.is_cpu and weight.is_shared()) and not torch_private.may_be_shared(weight)
