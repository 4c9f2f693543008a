"""Find the models within a module, and attach an engine to each or take it off."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from surestep.models import find_spec, spec_for
from surestep.runtime import patching, quantizing
from surestep.runtime.dispatch import Invocation, ReplacedForward
from surestep.runtime.engine import Engine
from surestep.runtime.executors.graphs import Pool
from surestep.runtime.options import Options
from surestep.utils.context import set_to
from surestep.utils.names import join_names, named_parts, parts_of
from surestep.weights import layout

_wrapper: ContextVar[Any] = ContextVar("surestep_wrapper", default=None)


class ModelForward(patching.Patch):
    __slots__ = ("engine",)

    def __init__(
        self,
        module: nn.Module,
        pickle_format: int = patching.PICKLE_FORMAT,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(module, pickle_format)
        self.engine = None if options is None else Engine(Options.from_pickle(**options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if self.engine is None or torch.compiler.is_compiling() or _is_within_wrapper(model):
            return type(model).forward(model, *args, **kwargs)
        note_entry_points(model)
        return self.engine(model, Invocation(args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        options = None if self.engine is None else asdict(self.engine.options)
        return type(self), (self.module, patching.PICKLE_FORMAT, options)


class AroundForward(patching.WrappingPatch):
    """Guards a forward that other code, such as cache-dit, has put in place. The blocks are then fast."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, engine = self.module, engine_of(self.module)
        if engine is None or not self.is_needed or torch.compiler.is_compiling() or _is_within_wrapper(model):
            return self.inner(*args, **kwargs)
        note_entry_points(model)
        with set_to(_wrapper, self):
            return engine(model, Invocation(args, kwargs, ReplacedForward(self.inner)))


class GuardedMethod(patching.MethodPatch):
    """A causal VAE's `_encode` or `_decode`, which its engine runs in place of its forward."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, engine = self.module, engine_of(self.module)
        if (
            engine is None
            or torch.compiler.is_compiling()
            or spec_for(model).entry_points.get(self._path) in engine.options.ignored
        ):
            return self._run_own(model, args, kwargs)
        note_entry_points(model)
        return engine(model, Invocation(args, kwargs, self._run_own, method=self._path))

    def _run_own(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.own_method(model)(*args, **kwargs)


def models_in(module: nn.Module) -> dict[str, nn.Module]:
    """By name. A block, or a user's own arrangement of blocks, is a model of its own."""
    if is_compiled_wrapper(module):
        return {}
    found = dict(_known_models(module, ""))
    if any(spec_for(model).role != "text_encoder" for model in found.values()):
        return found
    is_users = not type(module).__module__.startswith("diffusers")
    has_blocks = any(map(spec_for(module).is_block, module.modules() if is_users else [module]))
    return {"": module} if has_blocks else found


def engine_of(model: nn.Module) -> Engine | None:
    forward = vars(model).get("_surestep")
    return None if forward is None else forward.engine


def named_models(target: Any) -> dict[str, nn.Module]:
    return {
        join_names(part_name, path): model
        for part_name, part in named_parts(target).items()
        for path, model in models_in(part).items()
    }


def denoisers_of(target: Any) -> dict[str, tuple[nn.Module, Engine]]:
    """The accelerated ones, with the ControlNets."""
    return {
        name: (model, engine)
        for name, model in named_models(target).items()
        if spec_for(model).is_denoiser and (engine := engine_of(model))
    }


def attach(model: nn.Module, options: Options, pool: Pool) -> int:
    """Returns how many layers are quantized. After an interrupt, the old options or the new hold in full."""
    if not options.quantize:
        quantizing.settle(model, options)
    forward: Any = vars(model).get("_surestep") or ModelForward(model, options=asdict(options))
    spec = spec_for(model)
    if spec.entry_points:
        methods = [vars(model)[name] for name in spec.entry_points if name in vars(model)]
        children = map(model.get_submodule, spec.entry_points.values())
        is_taken = not all(isinstance(method, GuardedMethod) for method in methods)
        if engine_of(model) is None and (is_taken or any(map(patching.installed, children))):
            return 0  # `low_memory` or other code has taken these places.
    # Where we find it again, whatever wraps `forward` later.
    vars(model)["_surestep"] = forward
    if spec.entry_points:
        for name in spec.entry_points:
            patching.install(model, GuardedMethod(model, patching.PICKLE_FORMAT, name), name)
    elif spec.executor == "graph_only" or spec.why_disabled:
        patching.install(model, forward)  # If other code has that place, little is lost.
    elif bypassed_entry_point(model) or patching.installed(model):
        patching.install_or_wrap(model, forward, AroundForward)
    forward.engine.configure(options, pool)
    # At once: the GPU may have room only for the quantized weights.
    return quantizing.settle(model, options) if options.quantize else 0


def detach(model: nn.Module) -> None:
    """The engine goes last. Until then it takes back what an interrupt has left undone."""
    if (forward := vars(model).get("_surestep")) is None:
        return
    device = forward.engine.stats.device
    quantizing.settle(model, Options())
    forward.engine.configure(Options(), Pool())
    layout.migrate(model.modules())
    layout.disarrange(model.modules(), spec_for(model).packed_groups(model))
    for module in model.modules():
        patching.uninstall(module)
    for name in [name for name, value in vars(model).items() if isinstance(value, GuardedMethod)]:
        del vars(model)[name]
    del vars(model)["_surestep"]
    forward.engine = None
    if device is not None and device.type == "cuda":
        torch.cuda.empty_cache()  # A graph's pool serves nothing else until it is handed back.


def note_entry_points(model: nn.Module) -> None:
    """Whatever is now in the place of the model's methods has led to us."""
    stats = engine_of(model).stats  # type: ignore[union-attr]
    for name in _entry_points(model):
        if not isinstance(method := vars(model).get(name), patching.Patch):
            with suppress(TypeError):  # Not every callable takes a weak reference.
                stats.entry_points[name] = weakref.ref(method)


def bypassed_entry_point(model: nn.Module) -> str | None:
    """A method that other code has replaced since a call last reached us."""
    for name in _entry_points(model):
        method, known = vars(model).get(name), engine_of(model).stats.entry_points.get(name)  # type: ignore[union-attr]
        is_ours = isinstance(method, patching.Patch) or (
            patching.is_library_wrapper(method) and patching.installed(model)
        )
        if not is_ours and (method is None or known is None or known() is not method):
            return name
    return None


def forget_overflows(target: Any) -> None:
    """Models that were upcast after an overflow try half precision again."""
    for part in parts_of(target).values():
        for engine in filter(None, map(engine_of, models_in(part).values())):
            engine.stats.overflows = False


def _entry_points(model: nn.Module) -> tuple[str, ...]:
    return tuple(spec_for(model).entry_points) or ("forward",)


def _is_within_wrapper(model: nn.Module) -> bool:
    """If so, the outer patch has found that it is not needed, since this one is reached."""
    wrapper = _wrapper.get()
    if wrapper is None or wrapper.module is not model:
        return False
    wrapper.is_needed = False
    return True


def _known_models(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if is_compiled_wrapper(module):
        return
    if find_spec(module):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _known_models(child, join_names(name, child_name))


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules
