"""Name the arguments of a module's forward, at less cost than `inspect.Signature.bind`."""

import inspect
from functools import cache
from typing import Any

from torch import nn


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = _parameter_names(type(module).forward)
    named = dict(zip(names, args, strict=False))
    if len(named) < len(args) or named.keys() & kwargs.keys():
        raise TypeError("was given arguments that it does not take")
    return named | kwargs


@cache
def _parameter_names(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
