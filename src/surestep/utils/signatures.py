"""Name the arguments of a module's forward, at less cost than `inspect.Signature.bind`."""

import inspect
from functools import cache
from typing import Any

from torch import nn


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = dict(zip(argument_names(module), args, strict=False))
    if len(named) < len(args) or named.keys() & kwargs.keys():
        raise TypeError("was given arguments that it does not take")
    return named | kwargs


def argument_names(module: nn.Module) -> list[str]:
    """Those that may be given by position."""
    return _parameter_names(type(module).forward)


@cache
def _parameter_names(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
