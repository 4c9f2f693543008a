"""Find the models within a module, and attach an engine to each or take it off."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from surestep.blocks import is_self_contained
from surestep.runtime import layout, narrowing, patching
from surestep.runtime.conventions import CAUSAL_VAES, MODELS, is_transformer
from surestep.runtime.dispatch import STAND_IN
from surestep.runtime.engine import Engine
from surestep.runtime.graphs import Pool
from surestep.runtime.ledger import Options
from surestep.runtime.names import join_names
from surestep.runtime.text_encoders import TextEngine, is_text_encoder

_HALVES = {"_encode": "encoder", "_decode": "decoder"}


class ModelForward(patching.Patch):
    __slots__ = ("engine",)

    def __init__(
        self,
        module: nn.Module,
        pickle_format: int = patching.PICKLE_FORMAT,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(module, pickle_format)
        kind = TextEngine if is_text_encoder(module) else Engine
        self.engine = None if options is None else kind(Options(**options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if self.engine is None or torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        return self.engine(model, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        options = None if self.engine is None else asdict(self.engine.options)
        return type(self), (self.module, patching.PICKLE_FORMAT, options)


class GuardedMethod(patching.MethodPatch):
    """A causal VAE's `_encode` or `_decode`, which its engine runs in place of its forward."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, engine = self.module, engine_of(self.module)
        if engine is None or _HALVES[self._path] in engine.options.ignored or torch.compiler.is_compiling():
            return self._run_own(model, args, kwargs)
        return engine(model, args, kwargs | {STAND_IN: self._run_own})

    def _run_own(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.own_method(model)(*args, **kwargs)


def models_in(module: nn.Module) -> dict[str, nn.Module]:
    """By name. A block, or a user's own arrangement of blocks, is a model of its own."""
    found = dict(_known_models(module, ""))
    if not all(map(is_text_encoder, found.values())) or _is_compiled(module):
        return found
    is_users = not type(module).__module__.startswith("diffusers")
    has_blocks = any(map(is_self_contained, module.modules() if is_users else [module]))
    return {"": module} if has_blocks else found


def engine_of(model: nn.Module) -> Engine | TextEngine | None:
    forward = vars(model).get("_surestep")
    return None if forward is None else forward.engine


def attach(model: nn.Module, options: Options, pool: Pool) -> bool:
    """False if unknown code has replaced the model's forward."""
    if engine_of(model) is None:
        forward = ModelForward(model, options=asdict(options))
        if isinstance(model, CAUSAL_VAES):
            if patching.installed(model.decoder) or _HALVES.keys() & vars(model).keys():
                return True  # `low_memory` or other code has taken these places.
            for name in _HALVES:
                patching.install(model, GuardedMethod(model, patching.PICKLE_FORMAT, name), name)
        elif not patching.install(model, forward):
            return is_text_encoder(model)  # It only goes without a graph.
        # Where we find it again, whatever wraps `forward` later.
        vars(model)["_surestep"] = forward
    vars(model)["_surestep"].engine.configure(options, pool)
    return True


def detach(model: nn.Module) -> None:
    forward = vars(model).pop("_surestep", None)
    if forward is None:
        return
    device, forward.engine = forward.engine.ledger.device, None
    for name in _HALVES:
        if isinstance(vars(model).get(name), GuardedMethod):
            del vars(model)[name]
    for module in model.modules():
        patching.uninstall(module)
    narrowing.settle(model, Options())
    layout.disarrange(model.modules())
    if device is not None and device.type == "cuda":
        torch.cuda.empty_cache()  # A graph's pool serves nothing else until it is handed back.


def _known_models(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, MODELS) or is_transformer(module) or is_text_encoder(module):
        yield name, module
    elif not _is_compiled(module):
        for child_name, child in module.named_children():
            yield from _known_models(child, join_names(name, child_name))


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules
