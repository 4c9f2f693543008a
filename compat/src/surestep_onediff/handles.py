"""A second module over the state of a first, so that surestep can speed up one and leave the other eager.

That works because surestep's rewrites run only within a call of the module that it was handed.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import nn

from surestep import SurestepError

PICKLE_FORMAT = 1
# What wraps a module's calls belongs to one of the two alone.
_OWN = frozenset(
    {"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_surestep", "_link", "_deployment"}
)


@dataclass
class _Link:
    original: nn.Module
    # Handles that stand in for some of its children, and the names of the attributes taken from it.
    children: list[Any]
    taken: set[str] = field(default_factory=set)


class Handle(nn.Module):
    """Comes before the module's own class in a subclass of both. With no `_link`, it is the module itself."""

    @property
    def _torch_module(self) -> nn.Module:
        return link.original if (link := vars(self).get("_link")) else self

    def __getattribute__(self, name: str) -> Any:
        _follow(object.__getattribute__(self, "__dict__"))
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or self._torch_module is self:
            super().__setattr__(name, value)
        else:
            setattr(self._torch_module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _OWN or self._torch_module is self:
            super().__delattr__(name)
        else:
            delattr(self._torch_module, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank_handle, (*type(self).__bases__, PICKLE_FORMAT), vars(self)


def handle_for(module: Any, mixin: Any) -> Any:
    if isinstance(module, Handle):
        return module
    cls: Any = type(module)
    if "forward" in vars(module):  # Whatever wraps it, such as offloading, is bound to this very object.
        module.__class__ = _subclass(mixin, cls)
        return module
    handle = blank_handle(mixin, cls)
    children = [handle_for(child, mixin) for child in module.children() if _holds_a_model(child)]
    vars(handle)["_link"] = _Link(module, children)
    return handle


def blank_handle(mixin: type, cls: type, pickle_format: int = PICKLE_FORMAT) -> Any:
    if pickle_format > PICKLE_FORMAT:
        raise SurestepError(
            f"this compiled {cls.__name__} was pickled in format {pickle_format}, and this surestep-onediff "
            f"reads formats up to {PICKLE_FORMAT}. It needs a newer surestep-onediff: upgrade to load it"
        )
    return object.__new__(_subclass(mixin, cls))


@cache
def _subclass(mixin: type, cls: type) -> Any:
    """Under the same name, which diffusers writes into saved pipelines."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (mixin, cls), names)  # type: ignore[misc]


def _holds_a_model(module: nn.Module) -> bool:
    """surestep attaches to UNets, ControlNets and the halves of VAEs, which all begin with a `conv_in`."""
    return any("conv_in" in inner._modules for inner in module.modules())


def _follow(own: dict[str, Any]) -> None:
    """Take the original's attributes as they are now. Its tables of weights and hooks are shared outright."""
    if (link := own.get("_link")) is None:
        return
    state = {name: value for name, value in vars(link.original).items() if name not in _OWN}
    if link.children:
        handles = {handle._torch_module: handle for handle in link.children}
        modules = {name: handles.get(child, child) for name, child in state["_modules"].items()}
        # The same table for as long as it holds, or surestep would take it for a change.
        state["_modules"] = own["_modules"] if own.get("_modules") == modules else modules
    for name in link.taken - state.keys():
        own.pop(name, None)
    own.update(state)
    link.taken = set(state)
