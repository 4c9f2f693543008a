"""Call blocks through torch.compile: with static sizes at first, and dynamic ones once a size changes."""

import warnings
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.errors import one_line
from surestep.ops import traced
from surestep.ops.quantized_attention import attending_in_8_bits, is_attending_in_8_bits
from surestep.runtime.executors import block_graphs
from surestep.runtime.guards import probe
from surestep.runtime.guards.prequantized import quantizer_of
from surestep.runtime.guards.snapshot import Snapshot
from surestep.utils import arguments
from surestep.utils.reasons import Reason
from surestep.utils.torch_private import compiler_errors

_FAILED = "failed to compile with"
# One class of block may serve the prompt, the image and both together.
_MOST_STATIC_FORMS = 4
_MOST_CHECKED = 256
_GRAPH_BREAKS = ("Unsupported", "UserError")
_TOO_MANY_GRAPHS = "FailOnRecompileLimitHit"
_CONSTANTS = (bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device, Enum)


class _BlockClass:
    """What is known of one class of block, in one dtype on one device."""

    def __init__(self, forward: Callable[..., Any], model_call: int) -> None:
        self.forward, self.first_call = forward, model_call
        # The arguments, but for their tensors' contents, that have a graph of their own.
        self.static: set[Any] = set()
        # The sizes and strides at which it has agreed with eager, each with whether the graph was static.
        self.checked: set[Any] = set()
        self.is_one_graph = True
        # For the other forms. With None, torch makes dynamic only the sizes that it has seen change.
        self.dynamic: bool | None = None
        self.failure: Reason | None = None

    def compiled(self, form: Any) -> Callable[..., Any]:
        if form in self.static:
            return _compiled(self.forward, False, self.is_one_graph, form)
        return _compiled(self.forward, self.dynamic, self.is_one_graph)

    def give_up(self, block: nn.Module, cause: str) -> None:
        self.failure = Reason(cause)
        warnings.warn(f"surestep leaves {type(block).__name__} to eager: it {cause}", stacklevel=1)


class Result(NamedTuple):
    output: Any
    why_eager: Reason | None = None


class BlockCompiler:
    """For the blocks of one model."""

    def __init__(self) -> None:
        self.model_calls = 0
        self._classes: dict[Any, _BlockClass] = {}

    def forget_checks(self) -> None:
        for known in self._classes.values():
            known.checked.clear()

    def run(
        self, block: nn.Module, args: Any, kwargs: Any, scales: Iterable[float], announce: Callable[[], None]
    ) -> Result:
        """`announce` is called before anything that may compile."""
        own = type(block).forward
        tensors: list[Tensor] = []
        constants: list[Any] = [*scales]  # A static graph would be compiled again for each LoRA scale.
        try:
            _split((args, kwargs), tensors, constants)
        except TypeError as error:  # Such as a cache, which the check would advance twice.
            return Result(own(block, *args, **kwargs), Reason(str(error)))
        key = (own, tensors[0].dtype, tensors[0].device) if tensors else own
        known = self._classes.get(key) or self._classes.setdefault(key, _BlockClass(own, self.model_calls))
        if known.failure:
            return Result(own(block, *args, **kwargs), known.failure)
        sizes = tuple([tensor.shape for tensor in tensors])
        form = key, sizes, tuple(constants)
        if known.first_call == self.model_calls and len(known.static) < _MOST_STATIC_FORMS:
            known.static.add(form)
        # A first block often gets other strides than the rest, and so another graph.
        layout = sizes, tuple([tensor.stride() for tensor in tensors])
        if (layout, form in known.static) in known.checked:
            return Result(_run(known, form, block, args, kwargs), known.failure)
        announce()
        output, is_proven = _check(known, form, block, args, kwargs)
        if is_proven:
            if len(known.checked) == _MOST_CHECKED:
                known.checked.clear()
            known.checked.add((layout, form in known.static))
        return Result(output, known.failure)


def _run(known: _BlockClass, form: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        return known.compiled(form)(block, *args, **kwargs)
    except compiler_errors() as error:
        if not known.is_one_graph:  # Part of the block may have run, so only the engine can start again.
            known.give_up(block, f"{_FAILED} {one_line(error)}")
            raise
    # If eager raises too, the compiler was not at fault.
    return _check(known, form, block, args, kwargs)[0]


def _check(known: _BlockClass, form: Any, block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Make one call both ways, and say whether they agree. No example can be built of an unknown block."""
    spare = _copied((args, kwargs))  # A block may write into its arguments.
    if traced.matmul_formats() or is_attending_in_8_bits():
        # Rounding inputs to 8 bits would blow up the least difference. That work is checked as ops.
        with traced.multiplying_in(()), attending_in_8_bits(False):
            output, is_proven = _check(known, form, block, args, kwargs)
        return known.compiled(form)(block, *spare[0], **spare[1]) if is_proven else output, is_proven
    processors = [inner.processor for inner in block.modules() if hasattr(inner, "processor")]
    quantized = set(filter(quantizer_of, block.modules()))  # They set themselves up in their first call.
    before = Snapshot(block, watches_weights=False, processors=processors, unread=quantized)
    writes = _writes_to(block)
    expected = known.forward(block, *args, **kwargs)
    if not before.holds(block, every_weight=False) or writes != _writes_to(block):
        known.give_up(block, "changes its own state")
    elif arguments.is_finite(expected):  # Otherwise nothing is proven, and the engine will see to it.
        try:
            result = _run_first(known, form, block, *spare)
        except compiler_errors() as error:
            known.give_up(block, f"{_FAILED} {one_line(error)}")
            return expected, False
        if not (reason := probe.why_different(result, expected)):
            return _keeping_aliases(result, expected, (args, kwargs)), True
        known.give_up(block, f"{reason} when compiled")
    return expected, False


def _keeping_aliases(compiled: Any, eager: Any, given: Any) -> Any:
    """`compiled`, so that the first call gives the same bits as later ones.

    It ran on copies, so an output that shares an argument's memory has to be eager's.
    """
    storages = {tensor.untyped_storage().data_ptr() for tensor in arguments.tensors_in(given)}
    counterparts = iter(arguments.tensors_in(eager))

    def choose(tensor: Tensor) -> Tensor:
        other = next(counterparts)
        return other if other.untyped_storage().data_ptr() in storages else tensor

    return arguments.map_tensors(choose, compiled)


def _run_first(known: _BlockClass, form: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
    """As one graph if it can be, since a failure then comes before any of the block has run."""
    try:
        return known.compiled(form)(block, *args, **kwargs)
    except compiler_errors() as error:
        cause = type(error).__name__
        if not known.is_one_graph:
            raise
        if cause in _GRAPH_BREAKS:
            known.is_one_graph = False
        elif cause == _TOO_MANY_GRAPHS and form in known.static:
            known.static.remove(form)  # Something else keeps changing, such as an attribute.
        elif cause == _TOO_MANY_GRAPHS and not known.dynamic:
            known.dynamic = True
        else:
            raise
    return _run_first(known, form, block, args, kwargs)


def _split(value: Any, tensors: list[Tensor], constants: list[Any]) -> None:
    """Raises `TypeError` for an object that may hide state."""
    cls = type(value)
    if cls is Tensor or cls is nn.Parameter:
        tensors.append(value)
    elif cls is tuple or cls is list or cls is dict:
        for item in value.values() if cls is dict else value:
            _split(item, tensors, constants)
    elif isinstance(value, _CONSTANTS):
        constants.append(value)
    else:
        raise TypeError(f"was given a {cls.__name__}")


def _copied(value: Any) -> Any:
    """With the same strides and the same tensors given twice, or the copy would need a graph of its own."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or not tensor.numel():
            return tensor
        if id(tensor) not in copies:
            span = 1 + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            memory = tensor.as_strided((span,), (1,)).clone()
            copies[id(tensor)] = memory.as_strided(tensor.shape, tensor.stride()).detach()
        return copies[id(tensor)]

    return arguments.map_tensors(copy, value)


def _writes_to(block: nn.Module) -> list[int]:
    return [buffer._version for buffer in block.buffers() if not buffer.is_inference()]


@cache
def _compiled(forward: Any, dynamic: bool | None, is_one_graph: bool, form: Any = None) -> Callable[..., Any]:
    """Each has graphs and a recompilation limit of its own."""
    if isinstance(forward, FunctionType):
        # torch keeps graphs by code object, and a dynamic one there would take over the static one's calls.
        own = forward
        forward = FunctionType(
            own.__code__.replace(), own.__globals__, None, own.__defaults__, own.__closure__
        )
        forward.__kwdefaults__ = own.__kwdefaults__
    return torch.compile(forward, backend=block_graphs.backend, dynamic=dynamic, fullgraph=is_one_graph)
