"""Send a block's call to its rewrite, but only inside a guarded call of its model."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from surestep.blocks.call import Call, NotUnderstoodError, Rewrite
from surestep.context import set_to
from surestep.runtime.patching import Patch

# A keyword argument of a model's call: a function of the model and the other arguments, to run in its place.
STAND_IN = "_surestep_forward"
Detours = Mapping[nn.Module, Callable[..., Any]]


class Running(NamedTuple):
    call: Call
    rewrites: Mapping[nn.Module, Rewrite]
    declined: set[nn.Module]


_running: ContextVar[Running | None] = ContextVar("surestep_running", default=None)
_detours: ContextVar[Detours | None] = ContextVar("surestep_detours", default=None)


def running(state: Running | None) -> AbstractContextManager[None]:
    return set_to(_running, state)


def detoured(detours: Detours) -> AbstractContextManager[None]:
    """Calls of these patched blocks go to the functions given, inside the blocks' hooks."""
    return set_to(_detours, detours)


def run_own(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if STAND_IN in kwargs:
        kwargs = dict(kwargs)
        return kwargs.pop(STAND_IN)(module, args, kwargs)
    return type(module).forward(module, *args, **kwargs)


def run_block(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], part: nn.Module | None = None
) -> Any:
    """`part` is a copy of `module` with fewer layers, which runs in its place."""
    state, body = _running.get(), module if part is None else part
    if state is not None and module in state.rewrites and not torch.is_grad_enabled():
        reason = state.call.barred.get(module)
        if reason is None:
            try:
                return state.rewrites[module].forward(state.call, body, *args, **kwargs)
            except NotUnderstoodError as error:
                reason = str(error)
        state.call.fallbacks[module] = reason
        state.declined.add(module)
    return run_own(body, args, kwargs)


class BlockForward(Patch):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling():
            return type(module).forward(module, *args, **kwargs)
        if (detours := _detours.get()) and module in detours:
            return detours[module](*args, **kwargs)
        return run_block(module, args, kwargs)
