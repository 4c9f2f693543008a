"""Send a block's call to its rewrite, but only inside a guarded call of its model."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.blocks.call import Call, NotUnderstoodError, Rewrite
from surestep.runtime.patching import Patch, can_install, install, installed
from surestep.utils import arguments
from surestep.utils.context import set_to
from surestep.weights.channels_last import in_fast_call
from surestep.weights.source import WeightSource

Detours = Mapping[nn.Module, Callable[..., Any]]


class Invocation(NamedTuple):
    """One call of a whole model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # A function of the model, `args` and `kwargs`, to run in place of its forward. Part of a graph's key.
    forward: Callable[[Any, Any, Any], Any] | None = None
    # Blocks that this call never reads, so that a graph of it need not watch them.
    skipped: tuple[nn.Module, ...] = ()
    # The model's method that was called. For any other than this, `forward` runs that method.
    method: str = "forward"
    # A graph that has been replayed for this call already, and its outcome. An OOM must still free the graph.
    replayed: tuple[weakref.ref[Any], Any] | None = None

    @property
    def is_replaced(self) -> bool:
        return isinstance(self.forward, ReplacedForward)

    def mapped(self, function: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> "Invocation":
        """In new containers, which the model may change: a UNet pops from its list of residuals."""
        args, kwargs = arguments.map_tensors(function, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)

    def run(self, model: nn.Module) -> Any:
        if self.forward is None:
            return type(model).forward(model, *self.args, **self.kwargs)
        return self.forward(model, self.args, self.kwargs)


class Running(NamedTuple):
    call: Call
    rewrites: Mapping[nn.Module, Rewrite]
    declined: set[nn.Module]


_running: ContextVar[Running | None] = ContextVar("surestep_running", default=None)
_detours: ContextVar[Detours | None] = ContextVar("surestep_detours", default=None)
_checks: ContextVar[Detours | None] = ContextVar("surestep_checks", default=None)


@dataclass(frozen=True)
class ReplacedForward:
    """Runs what other code has put in the place of the model's forward."""

    forward: Callable[..., Any]

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.forward(*args, **kwargs)


@dataclass(frozen=True)
class RewrittenForward:
    """Runs a function that takes the `Call` and the model, as a block's rewrite does."""

    forward: Callable[..., Any]

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = _running.get()
        assert state is not None
        return self.forward(state.call, model, *args, **kwargs)


@contextmanager
def running(state: Running | None) -> Iterator[None]:
    with set_to(_running, state), in_fast_call(state and state.call):  # type: ignore[arg-type]
        yield


def detoured(detours: Detours) -> AbstractContextManager[None]:
    """Calls of these patched blocks go to the functions given, inside the blocks' hooks."""
    return set_to(_detours, detours)


def before_blocks(checks: Detours) -> AbstractContextManager[None]:
    """Each function is called, with no arguments, before its block runs."""
    return set_to(_checks, checks)


def run_check_for(block: nn.Module) -> None:
    if (checks := _checks.get()) and block in checks:
        checks[block]()


def run_model(model: nn.Module, invocation: Invocation, state: Running) -> Any:
    with running(state), state.call.source.acquire(model):
        if (invocation.forward is None or invocation.method != "forward") and model in state.rewrites:
            return _run_rewrite(state, model, model, invocation.args, invocation.kwargs, invocation.method)
        return invocation.run(model)


def run_plain(model: nn.Module, invocation: Invocation, source: WeightSource) -> Any:
    """diffusers' own code throughout. Patched blocks still acquire their weights."""
    with (
        set_to(_running, Running(Call({}, source=source), {}, set())),
        in_fast_call(None),
        source.acquire(model),
    ):
        return invocation.run(model)


def run_block(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], part: nn.Module | None = None
) -> Any:
    """`part` is a copy of `module` with fewer layers, which runs in its place."""
    state, body = _running.get(), module if part is None else part
    if state is None:
        return type(body).forward(body, *args, **kwargs)
    run_check_for(module)
    with state.call.source.acquire(module):
        if module in state.rewrites and not torch.is_grad_enabled():
            return _run_rewrite(state, module, body, args, kwargs)
        return type(body).forward(body, *args, **kwargs)


def _run_rewrite(
    state: Running, block: nn.Module, body: nn.Module, args: Any, kwargs: Any, method: str = "forward"
) -> Any:
    reason = state.call.failed_probe.get(block)
    if reason is None:
        try:
            return state.rewrites[block].forward(state.call, body, *args, **kwargs)
        except NotUnderstoodError as error:
            reason = error.reason
    state.call.fallbacks[block] = reason
    state.declined.add(block)
    return _fall_back(state.call, body, args, kwargs, method)


def _fall_back(
    call: Call, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], method: str
) -> Any:
    """diffusers' code, and any hook within it, gets the layout that it would without us."""

    def contiguous(value: Any) -> Any:
        # A list is a cache, which the block writes into.
        is_images = isinstance(value, Tensor | tuple)
        return arguments.map_tensors(_contiguous_image, value) if is_images else value

    with call.watched():
        named = {name: contiguous(value) for name, value in kwargs.items()}
        return getattr(type(block), method)(block, *map(contiguous, args), **named)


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


def can_patch(block: nn.Module) -> bool:
    """False if unknown code has taken the place of its forward."""
    return installed(block) is not None or can_install(block)


def patch(block: nn.Module) -> None:
    if installed(block) is None:
        install(block, BlockForward(block))
