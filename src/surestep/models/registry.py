"""Find a model's spec. A family's file is imported at first use, so a failure disables only that family."""

import inspect
import re
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from surestep.errors import one_line
from surestep.models.spec import ModelSpec, diffusion_transformer
from surestep.models.stacks import has_repeats, stacked_blocks
from surestep.utils.support import NEWEST_DIFFUSERS, why_diffusers_before


class Entry(NamedTuple):
    package: str
    class_name: str
    # The dotted name of a `ModelSpec`.
    spec_name: str
    # The release of diffusers from which on the family's parity tests pass.
    oldest: str


ENTRIES: list[Entry] = []
# Any other transformer. Its own forward applies the LoRA scale, since no graph holds it.
GENERIC = diffusion_transformer(lora_scale_arg=None, graph_limit=None, parallel="sequence")
_by_class: WeakKeyDictionary[type, ModelSpec | None] = WeakKeyDictionary()
_looks_like_transformer: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
_TIMESTEP = re.compile(r"^(t|times?|sigmas?)$|timestep|noise_(time|level)")
_OTHER_ROLE = re.compile(r"U[Nn]et|VAE|Vae|[Ee]ncoder|Decoder|Block|Refiner")
# diffusers keeps these among its transformers.
_PARTS_OF_UNETS = (
    "Transformer2DModel",
    "DualTransformer2DModel",
    "DreamLiteTransformer2DModel",
    "TransformerTemporalModel",
)


def register(package: str, class_name: str, spec_name: str, oldest: str = NEWEST_DIFFUSERS) -> None:
    """By names, so that nothing is imported yet. The class is defined in `package` or below it."""
    ENTRIES.append(Entry(package, class_name, spec_name, oldest))
    forget_specs()


def forget_specs() -> None:
    _by_class.clear()
    _looks_like_transformer.clear()
    _load.cache_clear()
    _without_family.cache_clear()


def find_spec(model: nn.Module) -> ModelSpec | None:
    """That of its class or of its nearest base, or else the generic one if it is a transformer."""
    cls = type(model)
    if cls not in _by_class:
        _by_class[cls] = spec_of_class(cls)
    return _by_class[cls] or (GENERIC if _is_transformer(model) else None)


def spec_for(model: nn.Module) -> ModelSpec:
    """A module of no known class counts as a user's own arrangement of a UNet's blocks."""
    return find_spec(model) or _unet_blocks()


def spec_of_class(cls: type) -> ModelSpec | None:
    for base in cls.__mro__:
        for package, class_name, spec_name, oldest in ENTRIES:
            if base.__name__ == class_name and f"{base.__module__}.".startswith(f"{package}."):
                cause = why_diffusers_before(oldest)
                return _without_family(base, cause) if cause else _load(spec_name, base)
    return None


@cache
def _load(spec_name: str, cls: type[nn.Module]) -> ModelSpec:
    module, _, name = spec_name.rpartition(".")
    try:
        return replace(getattr(import_module(module), name), cls=cls)
    except (ImportError, AttributeError) as error:
        cause = f"is of a family that needs something this release of diffusers lacks ({one_line(error)})"
        return _disabled(cls, cause)


@cache
def _without_family(cls: type[nn.Module], cause: str) -> ModelSpec:
    """A transformer takes the generic path, unsharded since its `_cp_plan` may be incomplete."""
    if cls.__module__.startswith("diffusers.models.transformers."):
        return replace(GENERIC, parallel=None, why_generic=cause)
    return _disabled(cls, f"has no rewrite for this release ({cause})")


def _disabled(cls: type[nn.Module], cause: str) -> ModelSpec:
    return ModelSpec(cls=cls, role="other", lora_scale_arg=None, graph_limit=None, why_disabled=cause)


def _is_transformer(model: nn.Module) -> bool:
    """Or any other model that declares repeated blocks. A VAE's `forward` is never called."""
    if hasattr(type(model), "decode"):
        return False
    if getattr(model, "_repeated_blocks", None):
        return True
    # Kept, since every call of a model asks, and the answer may take a walk through all its layers.
    if model not in _looks_like_transformer:
        _looks_like_transformer[model] = _is_undeclared_transformer(model)
    return _looks_like_transformer[model]


def _takes_timestep(forward: Any) -> bool:
    """A text encoder, a projection or an upsampler takes none."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return any(map(_TIMESTEP.search, names))


def _is_undeclared_transformer(model: nn.Module) -> bool:
    cls = type(model)
    bases = [base for base in cls.__mro__ if issubclass(base, nn.Module) and base.__name__ != "ModelMixin"]
    stock = next((base for base in bases if base.__module__.startswith("diffusers.")), None)
    # A subclass's own forward may take only `*args`.
    if not (hasattr(cls, "enable_cache") or _takes_timestep(getattr(stock or cls, "forward", None))):
        return False
    if stock is not None:
        if not hasattr(stock, "from_pretrained") or stock.__name__ in _PARTS_OF_UNETS:
            return False
        if not stock.__module__.startswith("diffusers.models.controlnets."):
            return stock.__module__.startswith("diffusers.models.transformers.")
    inner = [module for module in model.modules() if module is not model]
    # A wrapper would hide the models within it from their own rewrites.
    if any(spec_of_class(kind) for kind in set(map(type, inner))):
        return False
    blocks = list(stacked_blocks(model, skips=find_spec))
    if stock is None and hasattr(cls, "enable_cache"):
        return bool(blocks) or not any(map(find_spec, inner))
    if any(map(_is_part_of_unet, inner)):
        return False
    return bool(blocks) if stock else has_repeats(blocks) and not _OTHER_ROLE.search(cls.__name__)


def _is_part_of_unet(module: nn.Module) -> bool:
    """diffusers' attention layer serves both kinds of model."""
    is_block = _unet_blocks().is_block(module) and type(module).__name__ != "Attention"
    return is_block or isinstance(module, nn.GroupNorm)


def _unet_blocks() -> ModelSpec:
    return _load("surestep.models.unet.BLOCKS", nn.Module)
