"""Put a pipeline on the GPU within a budget of VRAM, and take it off again."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from surestep.errors import SurestepError
from surestep.models import spec_for
from surestep.runtime import budget, dispatch, patching
from surestep.runtime.attachment import engine_of, is_compiled_wrapper, models_in
from surestep.utils.arguments import tensors_in
from surestep.utils.hooks import offloads_weights
from surestep.utils.interrupts import uninterrupted
from surestep.utils.sizes import format_size
from surestep.utils.torch_private import is_compiled_in_place
from surestep.weights.quantize import add_state_dict_hook, remove_state_dict_hook
from surestep.weights.streaming import gpu as gpus
from surestep.weights.streaming.component import Component
from surestep.weights.streaming.division import Division, places_in
from surestep.weights.streaming.entries import back_to_host
from surestep.weights.streaming.planner import Planner

# Where an offloaded part holds its `Component`, and one that is simply on the GPU holds None.
_PLACED = "_surestep_vram"
# Around a module's hooks and whatever has replaced its forward.
_CALL = "_call_impl"
_VAE_METHODS = ("encode", "decode")


class Acquiring(patching.MethodPatch):
    """Has the module's weights on the GPU while the method runs. In a copy of the model it does nothing."""

    __slots__ = ("component",)

    def __init__(self, module: nn.Module, pickle_format: int, path: str) -> None:
        super().__init__(module, pickle_format, path)
        self.component: Callable[[], Component | None] = lambda: None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        method = self.own_method(module)
        if torch.compiler.is_compiling() or (component := self.component()) is None:
            return method(*args, **kwargs)
        dispatch.run_check_for(module)  # While it still holds its own weights.
        elements = 0 if component.is_running else sum(each.numel() for each in tensors_in((args, kwargs)))
        with component.acquire(module, (self._path, elements)):
            return method(*args, **kwargs)


def require_placeable(parts: Mapping[str, nn.Module]) -> None:
    for name, part in parts.items():
        modules = list(part.modules())
        if any(map(offloads_weights, modules)):
            problem = "is offloaded by diffusers or accelerate. Use one of the two"
        elif any(is_compiled_wrapper(module) or is_compiled_in_place(module) for module in modules):
            problem = "has gone through torch.compile. Use one of the two"
        elif any(weight.is_meta for weight in part.parameters()):
            problem = "has weights on the meta device. Load them first"
        else:
            continue
        raise SurestepError(f"vram cannot place {name or 'the model'}, since it {problem}")


def place(parts: Mapping[str, nn.Module], vram: int | None, ignored: tuple[str, ...]) -> None:
    """`vram` is None for all that is free. If this fails, the parts are on the CPU."""
    if (gpu := gpus.default_gpu()) is None:
        return
    planner = Planner(gpu, vram)
    parts = {name: part for part, name in {part: name for name, part in parts.items()}.items()}
    layout = budget.lay_out(parts, planner.limit, ignored)
    budget.require_room(layout, planner.limit)
    try:
        # First, since they may be on the GPU and in the way.
        for name, division in layout.offloaded.items():
            _offload(parts[name], division, planner)
        for name, part in parts.items():
            vars(part).setdefault(_PLACED, None)
            _move_the_rest(part, layout.offloaded.get(name), gpu.device)
    except BaseException:
        with uninterrupted():
            unplace(parts)
        raise
    if unpinned := [name or "the model" for name, own in _components(parts) if not own.is_pinned]:
        warnings.warn(
            f"surestep: host RAM could not be pinned for {', '.join(unpinned)}, so copies to the GPU are "
            "slower and hold up the model. Free some RAM, or raise the limit on locked memory",
            stacklevel=3,
        )


def is_placed(part: nn.Module) -> bool:
    return _PLACED in vars(part)


def unplace(parts: Mapping[str, nn.Module]) -> bool:
    """Move back to the CPU whatever `place` has placed. False if it had placed nothing."""
    placed = [part for part in parts.values() if is_placed(part)]
    for part in placed:
        if (component := vars(part)[_PLACED]) is not None:
            component.release()
        _use_source(part, None)
        for places in places_in(part).values():
            back_to_host(places)
        for module in part.modules():
            for name in [name for name, value in vars(module).items() if isinstance(value, Acquiring)]:
                del vars(module)[name]
            remove_state_dict_hook(module)
        nn.Module.to(part, "cpu")
        vars(part).pop(_PLACED, None)
    return bool(placed)


def describe(parts: Mapping[str, nn.Module]) -> list[str]:
    """Where the VRAM goes, as lines for the report."""
    components = dict(_components(parts))
    if not components:
        return []
    planner = next(iter(components.values())).planner
    with planner.lock:
        held = sum(component.held for component in components.values())
        lines = [
            f"VRAM: a budget of {format_size(planner.limit)}, of which offloaded parts hold "
            f"{format_size(held)} and everything else {format_size(max(planner.gpu.allocated() - held, 0))}"
        ]
        for name, part in parts.items():
            if name in components:
                lines.append(f"  {name}: {_describe(components[name])}")
            elif is_placed(part):
                lines.append(f"  {name}: stays on the GPU")
    return lines


def streamed_bytes(part: nn.Module) -> int:
    """What each call of it copies to the GPU, under the present plan."""
    component = vars(part).get(_PLACED)
    return sum(component.blocks.sizes[index] for index in component.blocks.streamed) if component else 0


def _describe(component: Component) -> str:
    text = f"{format_size(component.held)} on the GPU for {format_size(component.total)} of weights"
    if count := len(component.blocks.groups):
        text += f"; {count - len(component.blocks.streamed)} of {count} blocks are resident"
    activations = component.planner.activations[component]
    if activations.latest in activations.measured:
        text += f"; its latest size needs {format_size(int(activations.bound()))} for activations"
    return text + "; its host RAM is not pinned" * (not component.is_pinned)


def _components(parts: Mapping[str, nn.Module]) -> Iterator[tuple[str, Component]]:
    return ((name, own) for name, part in parts.items() if (own := vars(part).get(_PLACED)) is not None)


def _offload(part: nn.Module, division: Division, planner: Planner) -> None:
    vars(part)[_PLACED] = None
    for module in part.modules():
        if module._parameters:
            add_state_dict_hook(module)
    models = models_in(part).values()
    is_denoiser = any(spec_for(model).is_denoiser for model in models)
    vars(part)[_PLACED] = component = Component(division, is_denoiser, planner)
    # Pipelines also call a part's inner models, such as the language model of a text encoder.
    methods = [(module, _CALL) for module in {part, *models, *_leading_to(part, division.blocks)}]
    for module, name in methods + [(part, name) for name in _VAE_METHODS if hasattr(type(part), name)]:
        patch = Acquiring(module, patching.PICKLE_FORMAT, name)
        patch.component = weakref.ref(component)
        vars(module).setdefault(name, patch)
    _use_source(part, component)


def _leading_to(module: nn.Module, blocks: Any) -> list[nn.Module]:
    """The blocks, and the modules around them."""
    if module in blocks:
        return [module]
    inner = [found for child in module.children() for found in _leading_to(child, blocks)]
    return [module, *inner] if inner else []


def _use_source(part: nn.Module, component: Component | None) -> None:
    for engine in filter(None, map(engine_of, models_in(part).values())):
        engine.use_source(component)


def _move_the_rest(part: nn.Module, division: Division | None, device: torch.device) -> None:
    if division is None:
        nn.Module.to(part, device)
        return
    staying = {id(places[0].weight) for places in division.fixed} | set(map(id, part.buffers()))
    part._apply(lambda tensor: tensor.to(device) if id(tensor) in staying else tensor)
