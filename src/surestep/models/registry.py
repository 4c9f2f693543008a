"""Find a model's spec. A family's file is imported at first use, so a failure disables only that family."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from surestep.errors import one_line
from surestep.models.spec import ModelSpec, diffusion_transformer


class Entry(NamedTuple):
    package: str
    class_name: str
    # The dotted name of a `ModelSpec`.
    spec_name: str


ENTRIES: list[Entry] = []
# Any other transformer. Its own forward applies the LoRA scale, since no graph holds it.
GENERIC = diffusion_transformer(lora_scale_arg=None, graph_limit=None, parallel="sequence")
_by_class: WeakKeyDictionary[type, ModelSpec | None] = WeakKeyDictionary()


def register(package: str, class_name: str, spec_name: str) -> None:
    """By names, so that nothing is imported yet. The class is defined in `package` or below it."""
    ENTRIES.append(Entry(package, class_name, spec_name))
    forget_specs()


def forget_specs() -> None:
    _by_class.clear()
    _load.cache_clear()


def find_spec(model: nn.Module) -> ModelSpec | None:
    """That of its class or of its nearest base, or else the generic one if it is a transformer."""
    cls = type(model)
    if cls not in _by_class:
        _by_class[cls] = spec_of_class(cls)
    return _by_class[cls] or (GENERIC if _is_transformer(model) else None)


def spec_for(model: nn.Module) -> ModelSpec:
    """A module of no known class counts as a user's own arrangement of a UNet's blocks."""
    return find_spec(model) or _load("surestep.models.unet.BLOCKS", nn.Module)


def spec_of_class(cls: type) -> ModelSpec | None:
    for base in cls.__mro__:
        for package, class_name, spec_name in ENTRIES:
            if base.__name__ == class_name and f"{base.__module__}.".startswith(f"{package}."):
                return _load(spec_name, base)
    return None


@cache
def _load(spec_name: str, cls: type[nn.Module]) -> ModelSpec:
    module, _, name = spec_name.rpartition(".")
    try:
        return replace(getattr(import_module(module), name), cls=cls)
    except (ImportError, AttributeError) as error:
        cause = f"is of a family that needs something this release of diffusers lacks ({one_line(error)})"
        return ModelSpec(cls=cls, role="other", lora_scale_arg=None, graph_limit=None, why_disabled=cause)


def _is_transformer(model: nn.Module) -> bool:
    """Or any other model that declares repeated blocks. A VAE's `forward` is never called."""
    cls = type(model)
    has_blocks = hasattr(cls, "enable_cache") or bool(getattr(model, "_repeated_blocks", None))
    return has_blocks and not hasattr(cls, "decode")
