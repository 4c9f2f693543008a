"""Run diffusers' half-precision layers in fp32, without changing their weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surestep.ops.backend import HALVES
from surestep.utils import arguments

# Those that want all their operands in one dtype. The rest promote by themselves.
_UNPROMOTING = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d, F.group_norm, F.layer_norm),
    *(F.rms_norm, torch.rms_norm),
    *(F.scaled_dot_product_attention, torch.matmul, torch.bmm, torch.baddbmm, Tensor.matmul),
}


def upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


class InFp32(TorchFunctionMode):
    """Runs half-precision layers in fp32. A weight is upcast only while it is used."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _UNPROMOTING:
            args, kwargs = arguments.map_tensors(upcast, (args, kwargs))
        elif (
            function is Tensor.to and args[0].dtype == torch.float32 and not isinstance(args[0], nn.Parameter)
        ):
            # Models cast activations to their weights' dtype on the way.
            args = tuple(map(_no_half, args))
            kwargs = {name: _no_half(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _no_half(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument
