"""The calls that a pipeline's models have seen, and running them again on noise."""

from typing import Any

import torch
from torch import nn

from surestep.models import spec_for
from surestep.runtime.attachment import engine_of, models_in
from surestep.runtime.dispatch import Invocation
from surestep.runtime.engine import Engine
from surestep.runtime.guards.scan import RewriteScan
from surestep.utils.call_shapes import made_up
from surestep.utils.hooks import has_library_hook
from surestep.utils.names import join_names, parts_of


def collect(target: Any) -> dict[str, list[Any]]:
    return {name: list(engine.stats.calls.values()) for name, (_, engine) in _engines(target).items()}


def repeat(target: Any, calls: dict[str, list[Any]]) -> None:
    """Only those that were made on this type of device, in this dtype, and never through a user's code."""
    generator = torch.Generator().manual_seed(0)
    for name, (model, engine) in _engines(target).items():
        scan = engine.scan(model)
        if has_library_hook(model) or not (isinstance(scan, RewriteScan) and scan.is_trusted):
            continue
        weight, overflows = next(model.parameters()), engine.stats.overflows
        for call in calls.get(name, ()):
            if (call["device"], call["dtype"]) == (weight.device.type, str(weight.dtype)):
                args, kwargs = made_up(call["arguments"], weight.device, generator)
                with torch.no_grad():
                    for _ in range(1 + weight.is_cuda):  # The second call captures the graph.
                        engine.guard(model, Invocation(args, kwargs))
                engine.stats.overflows = overflows  # Noise says nothing of real inputs.


def _engines(target: Any) -> dict[str, tuple[nn.Module, Engine]]:
    return {
        join_names(part_name, path): (model, engine)
        for part_name, part in parts_of(target).items()
        for path, model in models_in(part).items()
        if (engine := engine_of(model)) and spec_for(model).role != "text_encoder"
    }
