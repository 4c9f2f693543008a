"""Load, switch and delete adapters. All state lies with the layers, which pipelines may share."""

import math
import os
import threading
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, Literal
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from surestep.errors import SurestepError
from surestep.lora import merging
from surestep.lora.merging import Adapted
from surestep.lora.reading import read_adapter
from surestep.runtime.names import parts_of

_adapted: WeakKeyDictionary[nn.Module, Adapted] = WeakKeyDictionary()
_lock = threading.RLock()


def load(
    pipe: Any,
    source: str | os.PathLike[str] | Mapping[str, Tensor],
    name: str | None = None,
    *,
    scale: float | None = 1.0,
    keep_on: Literal["device", "cpu"] = "device",
    **options: Any,
) -> str:
    """Load a LoRA, merge it at `scale` on top of the active ones, and return its name.

    With a `scale` of `None` it waits for `activate`. `keep_on` says where its factors and the original
    weights are kept. `source` and `options`, such as `weight_name`, are as for `pipe.load_lora_weights`.
    """
    if keep_on not in ("device", "cpu"):
        raise SurestepError(f'keep_on must be "device" or "cpu", not {keep_on!r}')
    with _lock:
        taken = loaded(pipe)
        name = name or next(free for number in count() if (free := f"default_{number}") not in taken)
        if name in taken:
            raise SurestepError(f"an adapter named {name} is loaded already")
        adapter = read_adapter(pipe, source, options)
        try:
            for layer, factors in adapter.items():
                _adapted.setdefault(layer, Adapted()).add(name, factors, layer, keep_on == "cpu")
            if scale is not None:
                activate(pipe, active(pipe) | {name: scale})
        except BaseException:
            if name in loaded(pipe):
                delete(pipe, name)
            raise
    return name


def activate(pipe: Any, adapters: str | Iterable[str] | Mapping[str, float]) -> None:
    """Merge exactly these adapters, each at its scale or at 1. With none, the weights are as they were."""
    scales = dict(adapters) if isinstance(adapters, Mapping) else dict.fromkeys(_as_names(adapters), 1.0)
    for name, scale in scales.items():
        if not isinstance(scale, int | float) or not math.isfinite(scale):
            raise SurestepError(f"the scale of {name} must be a finite number, not {scale!r}")
    with _lock:
        modules = _modules_of(pipe)
        layers = _layers_among(modules)
        _require_loaded(scales, layers)
        changing = {layer: own for layer, own in layers.items() if own.scales or own.factors.keys() & scales}
        merging.require_mergeable(changing, modules)
        merging.merge(changing, scales)


def delete(pipe: Any, names: str | Iterable[str] | None = None) -> None:
    """Take these adapters, or all, out of the weights, and free them."""
    with _lock:
        layers = _layers_among(_modules_of(pipe))
        doomed = set(_names_in(layers) if names is None else _as_names(names))
        _require_loaded(doomed, layers)
        if doomed & (scales := active(pipe)).keys():
            activate(pipe, {name: scale for name, scale in scales.items() if name not in doomed})
        for layer, own in layers.items():
            own.factors = {name: factors for name, factors in own.factors.items() if name not in doomed}
            if not own.factors:
                del _adapted[layer]


def active(pipe: Any) -> dict[str, float]:
    """The merged adapters, each with its scale."""
    with _lock:
        layers = _layers_among(_modules_of(pipe))
        scales = {name: scale for own in layers.values() for name, scale in own.scales.items()}
        return {name: scales[name] for name in _names_in(layers) if name in scales}


def loaded(pipe: Any) -> list[str]:
    """In the order of loading."""
    with _lock:
        return _names_in(_layers_among(_modules_of(pipe)))


def _modules_of(pipe: Any) -> list[nn.Module]:
    if isinstance(pipe, nn.Module):
        raise SurestepError(f"expected a diffusers pipeline, not {type(pipe).__name__}")
    return [module for part in parts_of(pipe).values() for module in part.modules()]


def _layers_among(modules: list[nn.Module]) -> dict[nn.Module, Adapted]:
    known = dict(_adapted)
    return {module: known[module] for module in modules if module in known}


def _names_in(layers: Mapping[nn.Module, Adapted]) -> list[str]:
    serials = {name: factors.serial for own in layers.values() for name, factors in own.factors.items()}
    return sorted(serials, key=serials.__getitem__)


def _as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _require_loaded(names: Iterable[str], layers: Mapping[nn.Module, Adapted]) -> None:
    known = _names_in(layers)
    if unknown := [str(name) for name in names if name not in known]:
        raise SurestepError(
            f"no adapter named {', '.join(unknown)}; loaded are: {', '.join(known) or 'none'}"
        )
