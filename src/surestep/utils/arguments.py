"""Walk the containers of tensors that models take and return."""

import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from surestep.utils.context import set_to

non_finite_input_is_allowed = ContextVar("surestep_allows_non_finite_input", default=False)


def allowing_non_finite_input() -> AbstractContextManager[None]:
    """A call that is given NaN or infinity then warns and returns what diffusers returns."""
    return set_to(non_finite_input_is_allowed, True)


class Constant:
    """A forward of our own that is hashable and never changes, so that it may be kept as a key."""


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` in new containers, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if _is_output(value):
        # An output leaves its fields that are None out of its keys, though its class may require them.
        required = (
            (each.name for each in fields(value) if each.default is MISSING) if is_dataclass(value) else ()
        )
        return type(value)(**dict.fromkeys(required) | map_tensors(function, dict(value)))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _collect(value, found)
    return found


def describe(value: Any) -> tuple[Any, ...]:
    """All of `value` but its tensors' contents. Raises `TypeError` for an object that may hide state."""
    if type(value) is Tensor:
        return value.shape, value.dtype, value.device
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    if type(value) in (tuple, list):
        return type(value), *map(describe, value)
    if type(value) is dict:
        return dict, *value, *map(describe, value.values())
    raise TypeError(f"was given a {type(value).__name__}")


def is_all_floats(value: Any) -> bool:
    """Whether its tensors are all floating, and it has no object that may hide state."""
    try:
        describe(dict(value) if _is_output(value) else value)
    except TypeError:
        return False
    tensors = tensors_in(value)
    return bool(tensors) and all(map(Tensor.is_floating_point, tensors))


def largest_magnitudes(value: Any) -> Tensor:
    """One number for each floating tensor, finite only if all of that tensor is."""
    tensors = [tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.numel()]
    peaks = [torch.linalg.vector_norm(tensor, math.inf) for tensor in tensors]
    return torch.stack([peak.to(peaks[0].device) for peak in peaks]) if peaks else torch.zeros(0)


def are_finite(magnitudes: Tensor) -> bool:
    return all(map(math.isfinite, magnitudes.tolist()))


def is_finite(value: Any) -> bool:
    return are_finite(largest_magnitudes(value))


def _is_output(value: Any) -> bool:
    """Of a model of diffusers or of transformers."""
    return isinstance(value, OrderedDict) and hasattr(value, "to_tuple")


def _collect(value: Any, found: list[Tensor]) -> None:
    if isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _collect(item, found)
