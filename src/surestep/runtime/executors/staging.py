"""Decide whether a family's staged forward may stand in for a model's own."""

import torch
from torch import nn

from surestep.blocks.call import Rewrite
from surestep.models import ModelSpec
from surestep.runtime.dispatch import Invocation, RewrittenForward
from surestep.runtime.guards import probe
from surestep.runtime.guards.opaque import is_from_library
from surestep.utils.reasons import Reason
from surestep.utils.signatures import argument_names, by_name


def staged_call(model: nn.Module, spec: ModelSpec, call: Invocation) -> Invocation | None:
    """None if the model's own forward has to run."""
    staged = spec.staged_forward
    if staged is None or call.forward is not None or type(model) is not spec.cls:
        return None
    if not all(map(_has_stock_methods, (spec.cls, *staged.helpers))):
        return None
    try:
        named = by_name(model, call.args, call.kwargs)
        arguments = staged.stage(model, **named) if named.keys() <= set(argument_names(model)) else None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None  # If the arguments are at fault, the model's own forward will say how.
    return None if arguments is None else Invocation((), arguments, RewrittenForward(staged.run))


def why_failed(model: nn.Module, spec: ModelSpec, device: torch.device) -> Reason | None:
    """Compares the two forwards on a small model. In fp32, since bf16's tolerance would hide a lost mask."""
    staged = spec.staged_forward
    assert staged is not None
    return probe.failing({model: Rewrite(staged.stage_and_run, staged.example)}, device, torch.float32).get(
        model
    )


def _has_stock_methods(cls: type) -> bool:
    methods = (getattr(value, "__func__", value) for value in vars(cls).values())
    return all(map(is_from_library, filter(callable, methods)))
