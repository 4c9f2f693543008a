"""An op: a PyTorch reference, and faster implementations that are checked against it.

The first call of each form (see `forms`) is preceded by a small one of that form, whose result is compared
with the reference's in fp32 on the CPU. An implementation that fails is disabled on that device.
"""

import inspect
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.errors import one_line
from surestep.ops import forms
from surestep.ops.backend import forced_backend
from surestep.ops.races import Example, Race
from surestep.ops.values import FeatureMap, Quantized
from surestep.utils.context import set_to
from surestep.utils.threads import one_cpu_thread
from surestep.utils.tolerances import excess_distance, tolerance

Function = Callable[..., Any]

OPS: list["Op"] = []
# Why each disabled implementation failed, by its name and the device.
failures: dict[tuple[str, torch.device], str] = {}
_sound: set[Hashable] = set()
_checks: ContextVar[bool] = ContextVar("surestep_checks_ops", default=True)
_used: ContextVar[set[str] | None] = ContextVar("surestep_used_implementations", default=None)
_only_references: ContextVar[bool] = ContextVar("surestep_only_references", default=False)


class Implementation(NamedTuple):
    name: str
    # Of the op's arguments. It goes by the GPU, dtypes and channels, so that a new size compiles nothing.
    supports: Callable[..., Any]
    run: Function
    # For code that compiles for each shape, as cuDNN does, where a small call would cost a second. It takes a
    # real call's result and arguments, and returns a few rows of that result and the arguments for them.
    excerpt: Function | None = None
    race: Race | None = None


class _InconclusiveError(Exception):
    """The user's input was not finite, so the result says nothing of the implementation."""


class Op:
    """Takes its arguments by position, the first of them on the device. It does not validate them."""

    def __init__(self, reference: Function, sizes_of: Function, writes: str | None) -> None:
        self.reference = reference
        self.implementations: list[Implementation] = []
        self._names = list(inspect.signature(reference).parameters)
        self._sizes_of = sizes_of
        self._written = slice(0) if writes is None else slice(at := self._names.index(writes), at + 1)
        OPS.append(self)

    def implementation(
        self,
        name: str,
        supports: Callable[..., Any],
        excerpt: Function | None = None,
        race_on: Example | None = None,
    ) -> Callable[[Function], Function]:
        """The first that supports a call runs it. `race_on` is for those that use TMA where there is one."""

        def register(run: Function) -> Function:
            race = race_on and Race(name, run, self.reference, race_on)
            self.implementations.append(Implementation(name, supports, run, excerpt, race))
            return run

        return register

    def __call__(self, *args: Any) -> Any:
        for each in self.implementations:
            if not each.supports(*args) or (each.race and not each.race.is_won(args[0])):
                continue
            if not (failures or _checks.get()) or self._passes_check(each, args):
                return each.run(*args)
        return self.reference(*args)

    def form_of(self, args: tuple[Any, ...]) -> Hashable:
        sizes, named = self._sizes_of(*args), zip(self._names, args, strict=True)
        return tuple(forms.form_of(arg, sizes.get(name, ())) for name, arg in named)

    def _passes_check(self, implementation: Implementation, args: tuple[Any, ...]) -> bool:
        device = next(_tensors_in(args)).device
        if (implementation.name, device) in failures or _only_references.get():
            return False
        if (used := _used.get()) is not None:
            used.add(implementation.name)
        # A forced back end is a request to run it or raise.
        if not _checks.get() or forced_backend() == "triton":
            return True
        form = self.form_of(args)
        key = implementation.name, device, form
        if key in _sound or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return True
        try:
            with one_cpu_thread(device):
                fault = self._find_fault(implementation, form, args, device)
        except _InconclusiveError:
            return True
        if fault:
            disable(implementation.name, device, fault)
            return False
        _sound.add(key)
        return True

    def _find_fault(
        self, implementation: Implementation, form: Any, args: tuple[Any, ...], device: torch.device
    ) -> str | None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if implementation.excerpt is None:
                generator, pairs = torch.Generator(device).manual_seed(0), zip(form, self._names, strict=True)
                args = tuple(forms.example_of(each, generator, name == "weight") for each, name in pairs)
                exact_args = forms.in_fp32_on_cpu(args)
            try:
                outputs = implementation.run(*args), args[self._written]
                if implementation.excerpt is not None:
                    outputs, args = implementation.excerpt(outputs[0], *args)
                results = list(_numbers_in(outputs))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return f"failed with {one_line(error)}"
            if implementation.excerpt is not None:
                exact_args = forms.in_fp32_on_cpu(args)
                if not all(tensor.isfinite().all() for tensor in _tensors_in(exact_args)):
                    raise _InconclusiveError
            with set_to(_only_references, True):
                expected = list(_numbers_in((self.reference(*exact_args), exact_args[self._written])))
        dtypes = [each.dtype for each in _tensors_in((args, outputs))]
        allowed = tolerance("op", *dtypes, *(each for each in args if isinstance(each, torch.dtype)))
        difference = excess_distance(results, expected, allowed)
        return None if difference is None else f"is off by {difference:.1e}"


def op(
    writes: str | None = None, sizes_of: Function | None = None, **sizes: forms.Sizes
) -> Callable[[Function], Op]:
    """Decorates a reference. `writes` names an argument that is an output.

    `sizes` are those of the arguments in a check. Where they depend on the call, `sizes_of` gives them.
    """
    return lambda reference: Op(reference, sizes_of or (lambda *_: sizes), writes)


def checking(is_on: bool) -> AbstractContextManager[None]:
    """Finding a call's form takes longer than many launches, so a call that repeats another goes without."""
    return set_to(_checks, is_on)


@contextmanager
def recording_use() -> Iterator[set[str]]:
    """Checks every op, and yields the names of the implementations that run."""
    used: set[str] = set()
    with checking(True), set_to(_used, used):
        yield used


@contextmanager
def suspended(names: Collection[str], device: torch.device) -> Iterator[None]:
    """Do without these implementations for a while."""
    keys = {(name, device) for name in names} - failures.keys()
    try:
        failures.update(dict.fromkeys(keys, "is being checked"))
        yield
    finally:
        for key in keys:
            failures.pop(key, None)


def disable(name: str, device: torch.device, fault: str) -> None:
    # One warning, since a missing C compiler fails every kernel. The report lists them all.
    is_first = all(other != device for _, other in failures)
    failures[name, device] = fault
    if is_first:
        warnings.warn(f"surestep uses PyTorch's operations in place of {name}, which {fault}", stacklevel=1)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Quantized):
        yield value.values
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)


def _numbers_in(value: Any) -> Iterator[Tensor]:
    """In a form that does not depend on the implementation."""
    from surestep.ops.moments import channel_statistics  # Its file defines an op.

    if isinstance(value, Tensor):
        yield value.cpu()
    elif isinstance(value, Quantized):
        yield forms.in_fp32_on_cpu(value).dequantize()
    elif isinstance(value, FeatureMap):
        yield from (value.values.cpu(), channel_statistics(value))
    elif isinstance(value, tuple):
        for item in value:
            yield from _numbers_in(item)
