"""The KV cache in a language model's output. A graph copies out only tensors, so it is taken apart."""

import sys
from copy import copy
from typing import Any

from torch import Tensor

from surestep.utils import arguments

Pairs = list[tuple[Tensor, Tensor]]


def take_apart(output: Any) -> tuple[Any, Pairs]:
    """The output, and each cached layer's keys and values. Raises for any other object that holds state."""
    pairs: Pairs = []
    for field in output.values() if isinstance(output, dict) else output:
        if _is_plain_cache(field):
            pairs += [(layer.keys, layer.values) for layer in field.layers]
        else:
            try:
                arguments.describe(field)
            except TypeError:
                raise TypeError(f"an output that holds a {type(field).__name__}") from None
    return output, pairs


def put_together(output: Any, pairs: Pairs) -> Any:
    """With a new cache around `pairs`, since the caller may append to it. The old one is the graph's."""
    if not pairs:
        return output
    remaining = iter(pairs)

    def renewed(field: Any) -> Any:
        if _is_plain_cache(field):
            field = copy(field)
            field.layers = list(map(copy, field.layers))
            for layer in field.layers:
                layer.keys, layer.values = next(remaining)
        return field

    if isinstance(output, dict):
        return type(output)(**{name: renewed(field) for name, field in output.items()})
    return tuple(map(renewed, output))


def _is_plain_cache(value: Any) -> bool:
    """One whose only state is its keys and values."""
    caches = sys.modules.get("transformers.cache_utils")
    if type(value) is not getattr(caches, "DynamicCache", None) or getattr(value, "offloading", True):
        return False
    return all(type(layer) is getattr(caches, "DynamicLayer", None) for layer in value.layers)
