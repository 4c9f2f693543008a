"""Find the models within a module, and attach an engine to each or take it off."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from surestep.blocks import is_block
from surestep.runtime import layout, patching
from surestep.runtime.conventions import MODELS, is_transformer
from surestep.runtime.engine import Engine
from surestep.runtime.graphs import Pool
from surestep.runtime.ledger import Options
from surestep.runtime.names import join_names


class ModelForward(patching.Patch):
    __slots__ = ("engine",)

    def __init__(
        self,
        module: nn.Module,
        pickle_format: int = patching.PICKLE_FORMAT,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(module, pickle_format)
        self.engine = None if options is None else Engine(Options(**options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if self.engine is None or torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        return self.engine(model, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        options = None if self.engine is None else asdict(self.engine.options)
        return type(self), (self.module, patching.PICKLE_FORMAT, options)


def models_in(module: nn.Module) -> dict[str, nn.Module]:
    """By name. A block, or a user's own arrangement of blocks, is a model of its own."""
    found = dict(_known_models(module, ""))
    if found or _is_compiled(module):
        return found
    is_users = not type(module).__module__.startswith("diffusers")
    return {"": module} if is_block(module) or (is_users and any(map(is_block, module.modules()))) else {}


def engine_of(model: nn.Module) -> Engine | None:
    forward = vars(model).get("_surestep")
    return None if forward is None else forward.engine


def attach(model: nn.Module, options: Options, pool: Pool) -> bool:
    """False if unknown code has replaced the model's forward."""
    if engine_of(model) is None:
        forward = ModelForward(model, options=asdict(options))
        if not patching.install(model, forward):
            return False
        # Where we find it again, whatever wraps `forward` later.
        vars(model)["_surestep"] = forward
    vars(model)["_surestep"].engine.configure(options, pool)
    return True


def detach(model: nn.Module) -> None:
    forward = vars(model).pop("_surestep", None)
    if forward is None:
        return
    device, forward.engine = forward.engine.ledger.device, None
    for module in model.modules():
        patching.uninstall(module)
    layout.disarrange(model.modules())
    if device is not None and device.type == "cuda":
        torch.cuda.empty_cache()  # A graph's pool serves nothing else until it is handed back.


def _known_models(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, MODELS) or is_transformer(module):
        yield name, module
    elif not _is_compiled(module):
        for child_name, child in module.named_children():
            yield from _known_models(child, join_names(name, child_name))


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules
