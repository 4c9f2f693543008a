"""Everything about a model that its forward can read, in a form that is quick to compare."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from surestep.runtime import scales
from surestep.runtime.foreign import is_plain_tensor

_BOOKKEEPING = set(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
# What wraps the model's forward runs outside ours, and holding it would keep the model alive.
_AROUND_MODEL = {"forward", "_old_forward", "_surestep", "_hf_hook", "_diffusers_hook"}
_AROUND_MODEL |= {"_forward_hooks", "_forward_pre_hooks"}
_code_of = attrgetter("forward", "__call__")


class Snapshot:
    """Holds each value it saw, so that no other object can take its identity."""

    def __init__(self, model: nn.Module, watches_weights: bool) -> None:
        self._modules = list(model.modules())[1:]
        self._classes = list({type(module): None for module in (model, *self._modules)})
        processors = (module.processor for module in self._modules if isinstance(module, Attention))
        self._processor_classes = list({type(processor): None for processor in processors})
        # Live views: reading them again is one pass in C, where walking the tree would take milliseconds.
        self._views: list[Iterable[Any]] = [vars(module).values() for module in self._modules]
        for module in (model, *self._modules):
            unread = (
                _BOOKKEEPING | {scales.attribute_of(module)} | (_AROUND_MODEL if module is model else set())
            )
            for name, value in vars(module).items():
                if name not in unread:
                    self._watch(value)
        self._values = self._read(model)
        self.tensors = [value for value in self._values if is_plain_tensor(value)] if watches_weights else []
        self._placement = self._read_placement()

    def holds(self, model: nn.Module) -> bool:
        """Whether nothing has changed. The contents of weights may have: nothing is derived from them."""
        values = self._read(model)
        unchanged = len(values) == len(self._values) and all(map(is_, values, self._values))
        return unchanged and self._read_placement() == self._placement

    def equals(self, other: "Snapshot") -> bool:
        """Whether the two differ only in which of several equal objects they saw."""
        return self._placement == other._placement and _are_alike(self._values, other._values)

    def _watch(self, value: Any) -> None:
        if isinstance(value, dict | list):
            view = dict.values(value) if isinstance(value, dict) else value
            self._views.append(view)
            for inner in view:
                self._watch(inner)

    def _read(self, model: nn.Module) -> list[Any]:
        values = [value for name, value in vars(model).items() if name not in _AROUND_MODEL]
        values += chain.from_iterable(self._views)
        values += map(type, self._modules)
        values += chain.from_iterable(map(_code_of, self._classes))
        values += [kind.__call__ for kind in self._processor_classes]
        return values

    def _read_placement(self) -> tuple[list[Any], ...]:
        return list(map(Tensor.data_ptr, self.tensors)), list(map(Tensor.stride, self.tensors))


def _are_alike(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    return isinstance(first, str | int | float) and first == second
