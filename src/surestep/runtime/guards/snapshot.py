"""Everything about a model that its forward can read, in a form that is quick to compare."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from surestep.blocks.projections import ATTENTION
from surestep.blocks.strengths import strength_attribute
from surestep.ops.values import buffers_of
from surestep.utils import torch_private
from surestep.weights.channels_last import ChannelsLastWeight, is_plain_tensor
from surestep.weights.tensor import QuantizedWeight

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
# Wan's VAE sets these anew in every call.
_AROUND_MODEL |= {f"_{half}{name}" for half in ("", "enc_") for name in ("feat_map", "conv_idx", "conv_num")}
_SAMPLING = 31
_END = object()
_code_of = attrgetter("forward", "__call__")


class Snapshot:
    """Holds each value it saw, so that no other object can take its identity."""

    def __init__(
        self,
        model: nn.Module,
        watches_weights: bool,
        processors: list[Any],
        unread: Collection[nn.Module] = (),
        adapters: Sequence[nn.Module] = (),
        skips_parameters: bool = False,
    ) -> None:
        """The attributes of `processors` and their classes are watched too. `unread` modules are not.

        Nor is the `scale` of `adapters`, a list that FLUX's pipeline replaces and that `Scales` follows.
        """
        self._modules = [module for module in model.modules() if module is not model and module not in unread]
        self._classes = list({type(module): None for module in (model, *self._modules)})
        layers = (module for module in self._modules if isinstance(module, ATTENTION))
        self._processor_classes = list({type(layer.processor): None for layer in layers})
        # Live views: reading them again is one pass in C, where walking the tree would take milliseconds.
        self._views: list[Collection[Any]] = []
        self._attributes = [vars(module) for module in self._modules]
        self._attributes_then = [attributes.copy() for attributes in self._attributes]
        self._adapters = [
            (vars(module), then)
            for module, then in zip(self._modules, self._attributes_then, strict=True)
            if module in adapters
        ]
        for module in (model, *self._modules):
            unwatched = (
                _BOOKKEEPING | {strength_attribute(module)} | (_AROUND_MODEL if module is model else set())
            )
            for name, value in vars(module).items():
                if name not in unwatched and not (skips_parameters and name == "_parameters"):
                    self._watch(value)
        for processor in processors:
            if processor not in adapters:  # Those are watched as modules.
                self._watch(getattr(processor, "__dict__", None))
        classes = {cls: None for processor in processors for cls in type(processor).__mro__}
        for cls in (cls for cls in classes if cls not in (object, nn.Module)):
            self._views.append(vars(cls).values())
            self._watch([value for name, value in vars(cls).items() if not name.startswith("__")])
        # Most hook tables are empty, and checking that they still are is cheaper than reading them.
        self._empty = [view for view in self._views if not view]
        self._views = [view for view in self._views if view]
        self._values = list(self._read(model))
        self._everything = [*self._values, *chain.from_iterable(map(dict.values, self._attributes))]
        self.tensors = list(filter(is_plain_tensor, self._everything)) if watches_weights else []
        self.quantized = [value for value in self._everything if type(value) is QuantizedWeight]
        self._quantized_as = list(map(_form_of, self.quantized))
        self._channels_last = [value for value in self._everything if type(value) is ChannelsLastWeight]
        self._placement = _placement(self.tensors)
        self._sampled_placement = _placement(self.tensors[::_SAMPLING])

    def holds(self, model: nn.Module, every_weight: bool) -> bool:
        """Whether nothing has changed. The contents of weights may have: nothing is derived from them.

        Only a graph depends on where each weight lies. Otherwise a few show whether the model was moved.
        """
        for now, then in self._adapters:
            then["scale"] = now.get("scale")
        try:
            if self._attributes != self._attributes_then:
                return False
        except (RuntimeError, ValueError):  # An array was replaced, and comparing it gave another array.
            return False
        if any(self._empty) or not all(map(is_, self._read(model), self._values)):
            return False
        if list(map(_form_of, self.quantized)) != self._quantized_as:
            return False
        if self.has_lost_layout():
            return False
        if every_weight:
            return _placement(self.tensors) == self._placement
        return _placement(self.tensors[::_SAMPLING]) == self._sampled_placement

    def buffers(self) -> list[Tensor]:
        """The memory of all the weights that a graph reads."""
        forms = (each.stored.quantized for each in self.quantized if not each.stored.is_offloaded)
        return [*self.tensors, *chain.from_iterable(map(buffers_of, forms))]

    def has_lost_layout(self) -> bool:
        """Whether other code has used a weight that was channels-last."""
        return nn.Parameter in map(type, self._channels_last)

    def equals(self, other: "Snapshot") -> bool:
        """Whether the two differ only in which of several equal objects they saw."""
        is_placed_alike = (self._placement, self._quantized_as) == (other._placement, other._quantized_as)
        return is_placed_alike and _are_alike(self._everything, other._everything)

    def _watch(self, value: Any) -> None:
        if isinstance(value, dict | list):
            view = dict.values(value) if isinstance(value, dict) else value
            self._views.append(view)
            for inner in view:
                self._watch(inner)

    def _read(self, model: nn.Module) -> Iterable[Any]:
        """Ends in a mark, so that a reading of another length differs somewhere."""
        return chain(
            (value for name, value in vars(model).items() if name not in _AROUND_MODEL),
            chain.from_iterable(self._views),
            map(type, self._modules),
            chain.from_iterable(map(_code_of, self._classes)),
            (cls.__call__ for cls in self._processor_classes),
            [_END],
        )


def _form_of(weight: Tensor) -> Any:
    """Releasing a weight changes its class."""
    return weight.stored.identity if type(weight) is QuantizedWeight else None


def _placement(tensors: list[Tensor]) -> tuple[list[Any], ...]:
    with torch_private.subclasses_ignored():
        return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors))


def _are_alike(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    return isinstance(first, str | int | float) and first == second
