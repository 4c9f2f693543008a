"""The parts of a pipeline, and dotted names within them."""

from typing import Any

from torch import nn

from surestep.errors import SurestepError


def parts_of(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {type(target).__name__: target}
    if not hasattr(type(target), "components"):
        raise SurestepError(f"expected a diffusers pipeline or a torch module, not {type(target).__name__}")
    return {name: value for name, value in vars(target).items() if isinstance(value, nn.Module)}


def named_parts(target: Any) -> dict[str, nn.Module]:
    """As options name them: within a bare module, names start at its children."""
    return {"": target} if isinstance(target, nn.Module) else parts_of(target)


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def is_within(name: str, prefixes: tuple[str, ...]) -> bool:
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)
