"""Send a block's call to its rewrite, but only inside a guarded call of its model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from surestep.blocks.call import Call, NotUnderstoodError, Rewrite
from surestep.runtime.patching import Patch


class Running(NamedTuple):
    call: Call
    rewrites: Mapping[nn.Module, Rewrite]
    declined: set[nn.Module]


_running: ContextVar[Running | None] = ContextVar("surestep_running", default=None)


@contextmanager
def running(state: Running | None) -> Iterator[None]:
    token = _running.set(state)
    try:
        yield
    finally:
        _running.reset(token)


def run_block(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = _running.get()
    if state is not None and module in state.rewrites and not torch.is_grad_enabled():
        reason = state.call.barred.get(module)
        if reason is None:
            try:
                return state.rewrites[module].forward(state.call, module, *args, **kwargs)
            except NotUnderstoodError as error:
                reason = str(error)
        state.call.fallbacks[module] = reason
        state.declined.add(module)
    return type(module).forward(module, *args, **kwargs)


class BlockForward(Patch):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling():
            return type(module).forward(module, *args, **kwargs)
        return run_block(module, args, kwargs)
