"""What to do about an output that is not finite: redo the call in fp32, or find where the fault began."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from surestep.runtime.dispatch import Invocation
from surestep.runtime.executors.fp32 import upcast
from surestep.utils import arguments
from surestep.weights.channels_last import as_stored, is_plain_tensor
from surestep.weights.host import HostWeight


def run_in_fp32(run: Callable[[Invocation], Any], call: Invocation, dtype: torch.dtype) -> Any:
    """Hand `run` its arguments in fp32, and return `dtype`."""
    output = run(call.mapped(upcast))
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
        if isinstance(weight, HostWeight):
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
