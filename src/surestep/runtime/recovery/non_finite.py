"""What to do about an output that is not finite: redo the call in fp32, or find where the fault began."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surestep.ops.backend import HALVES
from surestep.runtime.guards.opaque import is_plain_tensor
from surestep.utils import arguments
from surestep.weights.channels_last import as_stored
from surestep.weights.tensor import QuantizedWeight

# Those that want all their operands in one type. The rest promote by themselves.
_UNPROMOTING = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d, F.group_norm, F.layer_norm),
    *(F.rms_norm, torch.rms_norm),
    *(F.scaled_dot_product_attention, torch.matmul, torch.bmm, torch.baddbmm, Tensor.matmul),
}


def run_in_fp32(run: Callable[[Any, Any], Any], args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """Hand `run` its arguments in fp32, and return `dtype`."""
    output = run(*arguments.map_tensors(_upcast, (args, kwargs)))
    return arguments.map_tensors(
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, output
    )


def bad_argument(named: dict[str, Any]) -> str | None:
    for name, value in named.items():
        # Masks hold infinities on purpose.
        if "mask" not in name and not (
            math.isfinite(value) if type(value) is float else arguments.is_finite(value)
        ):
            return f"its argument {name}"
    return None


def first_fault(model: nn.Module, run: Callable[[], Any]) -> str:
    """The weight that is not finite, or else the first layer whose output is not."""
    weight: Tensor
    for name, weight in model.named_parameters():
        if type(weight) is QuantizedWeight:
            weight = weight.stored.original
        if is_plain_tensor(weight) and not weight.is_meta and not arguments.is_finite(as_stored(weight)):
            return f"its weight {name}"
    faults: list[str] = []

    def watch(name: str) -> Callable[..., None]:
        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            if not faults and not arguments.is_finite(output):
                faults.append(name)

        return check

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name:
                hooks.enter_context(module.register_forward_hook(watch(name)))
        run()
    return f"its layer {faults[0]}" if faults else "its output"


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


class InFp32(TorchFunctionMode):
    """Runs half-precision layers in fp32. A weight is upcast only while it is used."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _UNPROMOTING:
            args, kwargs = arguments.map_tensors(_upcast, (args, kwargs))
        elif (
            function is Tensor.to and args[0].dtype == torch.float32 and not isinstance(args[0], nn.Parameter)
        ):
            # Models cast activations to their weights' type on the way.
            args = tuple(map(_no_half, args))
            kwargs = {name: _no_half(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _no_half(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument
