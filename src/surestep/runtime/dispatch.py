"""Send a block's call to its rewrite, but only inside a guarded call of its model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.blocks.call import Call, NotUnderstoodError, Rewrite
from surestep.runtime.patching import Patch
from surestep.utils import arguments
from surestep.utils.context import set_to
from surestep.weights.channels_last import in_fast_call

# A keyword argument of a model's call: a function of the model and the other arguments, to run in its place.
STAND_IN = "_surestep_forward"
Detours = Mapping[nn.Module, Callable[..., Any]]


class Running(NamedTuple):
    call: Call
    rewrites: Mapping[nn.Module, Rewrite]
    declined: set[nn.Module]


_running: ContextVar[Running | None] = ContextVar("surestep_running", default=None)
_detours: ContextVar[Detours | None] = ContextVar("surestep_detours", default=None)


class ReplacedForward(NamedTuple):
    """A stand-in that runs what other code has put in the place of the model's forward."""

    forward: Callable[..., Any]

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.forward(*args, **kwargs)


@contextmanager
def running(state: Running | None) -> Iterator[None]:
    with set_to(_running, state), in_fast_call(state and state.call):  # type: ignore[arg-type]
        yield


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
        reason = state.call.failed_probe.get(module)
        if reason is None:
            try:
                return state.rewrites[module].forward(state.call, body, *args, **kwargs)
            except NotUnderstoodError as error:
                reason = str(error)
        state.call.fallbacks[module] = reason
        state.declined.add(module)
        return _fall_back(state.call, body, args, kwargs)
    return run_own(body, args, kwargs)


def _fall_back(call: Call, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """diffusers' code, and any hook within it, gets the layout that it would without us."""

    def contiguous(value: Any) -> Any:
        # A list is a cache, which the block writes into.
        is_images = isinstance(value, Tensor | tuple)
        return arguments.map_tensors(_contiguous_image, value) if is_images else value

    with call.watched():
        named = {name: contiguous(value) for name, value in kwargs.items()}
        return run_own(block, tuple(map(contiguous, args)), named)


def _contiguous_image(tensor: Tensor) -> Tensor:
    is_image = tensor.dim() > 3 and tensor.stride(1) == 1
    return tensor.contiguous() if is_image else tensor


class BlockForward(Patch):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling():
            return type(module).forward(module, *args, **kwargs)
        if (detours := _detours.get()) and module in detours:
            return detours[module](*args, **kwargs)
        return run_block(module, args, kwargs)
