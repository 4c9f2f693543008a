"""Replace a module's `forward` from the inside, leaving its class, hooks and signature as they are."""

import inspect
import weakref
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from surestep.errors import SurestepError

# The version of what a pickled model holds of ours: the arguments of each `Patch` subclass.
# Up to format 4, weights may be channels-last (see `layout.migrate`) and some classes have older paths.
# Format 4 has the option `fp8` in place of `quantize`. Format 3 has neither, format 2 lacks `step_cache` too,
# and format 1 also `capturable`. All four lack `low_memory`'s `Offloading`. They then take their defaults.
PICKLE_FORMAT = 5
_SAVED_BY_CACHE_DIT = "_original_forward"


def require_known_format(pickle_format: int) -> None:
    if pickle_format > PICKLE_FORMAT:
        raise SurestepError(
            f"this model was pickled in format {pickle_format}, and this surestep reads up to format "
            f"{PICKLE_FORMAT}: install a newer surestep"
        )


class Patch:
    """Stands in for a bound `forward`. Unlike one it pickles, follows a deep copy and makes no cycle."""

    __slots__ = ("_module",)

    def __new__(cls, module: nn.Module, pickle_format: int = PICKLE_FORMAT, *_: Any, **__: Any) -> Any:
        require_known_format(pickle_format)  # Before `__init__`, whose arguments a newer format may outgrow.
        return super().__new__(cls)

    def __init__(self, module: nn.Module, pickle_format: int = PICKLE_FORMAT) -> None:
        self._module = weakref.ref(module)

    def __get__(self, module: Any, owner: Any = None) -> "Patch":
        """It is bound already, as a bound method is. Other libraries put a forward back this way."""
        return self

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("this forward has outlived its module")
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(own_forward(self.module))

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return getattr(type(self.module).forward, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, PICKLE_FORMAT)


class MethodPatch(Patch):
    """Stands in for any method, whose name is the last word of `path`."""

    __slots__ = ("_path",)

    def __init__(self, module: nn.Module, pickle_format: int, path: str) -> None:
        super().__init__(module, pickle_format)
        self._path = path

    def own_method(self, module: nn.Module) -> MethodType:
        return MethodType(getattr(type(module), self._path.rpartition(".")[2]), module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own_method(self.module))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, PICKLE_FORMAT, self._path)


class WrappingPatch(Patch):
    """Runs around what other code has put in the place of the module's own forward."""

    __slots__ = ("inner", "is_needed")

    def __init__(self, module: nn.Module, pickle_format: int, inner: Any) -> None:
        super().__init__(module, pickle_format)
        self.inner = inner
        # Until `inner` turns out to be a wrapper around another patch.
        self.is_needed = True

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, PICKLE_FORMAT, self.inner)


def own_forward(module: nn.Module) -> MethodType:
    return MethodType(type(module).forward, module)


def is_wrapped(module: nn.Module) -> bool:
    """Whether calling `module` runs a `forward` that is neither its own nor ours."""
    return not _is_innermost(module, vars(module).get("forward"))


def is_library_wrapper(forward: Any) -> bool:
    """Whether it runs the hooks of accelerate or of diffusers, around a forward that `_places` finds."""
    return isinstance(forward, partial) and forward.func.__module__.startswith(("accelerate.", "diffusers."))


def runs_other_forward(module: nn.Module) -> bool:
    return isinstance(patch := installed(module), WrappingPatch) and patch.is_needed


def install(module: nn.Module, patch: Patch, method: str = "forward") -> bool:
    """Put `patch` where the module's own method is. False if unknown code holds that."""
    if method != "forward":
        return isinstance(vars(module).setdefault(method, patch), Patch)
    for holder, key in _places(module):
        if _is_innermost(module, holder.get(key)):
            holder[key] = patch
            return True
    return False


def can_install(module: nn.Module) -> bool:
    return any(_is_innermost(module, holder.get(key)) for holder, key in _places(module))


def install_or_wrap(module: nn.Module, patch: Patch, cls: type[WrappingPatch]) -> None:
    """Where unknown code has replaced the forward, a `cls` goes around that."""
    for holder, key in _places(module):
        if not is_library_wrapper(found := holder.get(key)):
            if not isinstance(found, WrappingPatch):
                holder[key] = patch if _is_innermost(module, found) else cls(module, PICKLE_FORMAT, found)
            break
    # cache-dit puts this back when it is disabled.
    if (saved := vars(module).get(_SAVED_BY_CACHE_DIT)) is not None and not isinstance(saved, Patch):
        vars(module)[_SAVED_BY_CACHE_DIT] = (
            patch if _is_innermost(module, saved) else cls(module, PICKLE_FORMAT, saved)
        )


def installed(module: nn.Module) -> Patch | None:
    found = (holder.get(key) for holder, key in _places(module))
    return next((forward for forward in found if isinstance(forward, Patch)), None)


def uninstall(module: nn.Module) -> None:
    """A patch that unknown code has wrapped cannot be taken out. It stays, switched off."""
    for holder, key in (*_places(module), (vars(module), _SAVED_BY_CACHE_DIT)):
        if isinstance(patch := holder.get(key), WrappingPatch):
            holder[key] = patch.inner
        elif isinstance(patch, Patch):
            if holder is vars(module) and key == "forward":
                del holder[key]
            else:
                holder[key] = own_forward(module)


def uninstall_everywhere(module: nn.Module) -> None:
    """From any other method too."""
    uninstall(module)
    for name in [name for name, value in vars(module).items() if isinstance(value, Patch)]:
        del vars(module)[name]


def _is_innermost(module: nn.Module, forward: Any) -> bool:
    return forward is None or isinstance(forward, Patch) or forward == own_forward(module)


def _places(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The attribute itself, then where the hooks of accelerate and of diffusers keep what they wrapped."""
    attributes = vars(module)
    yield attributes, "forward"
    if "_old_forward" in attributes:
        yield attributes, "_old_forward"
    for link in getattr(attributes.get("_diffusers_hook"), "_fn_refs", ())[:1]:
        yield vars(link), "forward" if link.original_forward is None else "original_forward"
