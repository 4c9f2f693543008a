"""Load, switch and delete adapters. Each call works out the new state first, and then switches to it once."""

import math
import os
import threading
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from typing import Any, Literal

from torch import Tensor, nn

from surestep.errors import SurestepError
from surestep.lora import merging
from surestep.lora.options import read_options
from surestep.lora.reading import read_adapter
from surestep.lora.state import Adapted, Loaded, Slot, states_of
from surestep.utils.names import parts_of

_States = dict[Slot, Adapted]
_lock = threading.RLock()
_serials = count()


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
        modules, before = _scan(pipe)
        chosen = read_options(pipe, options)
        name = _name_for(name or chosen.adapter_name, _names_in(before), chosen.hotswap)
        merged = _scales_in(before)
        scales = {other: merged[other] for other in merged if other != name}
        scales |= {} if scale is None else _checked({name: scale})
        after, serial = _without(before, {name}), next(_serials)
        for slot, delta in read_adapter(pipe, source, chosen).items():
            state = after.get(slot, Adapted())._replace(keeps_on_cpu=keep_on == "cpu")
            adapter = Loaded(delta.copy_to(state.storage_device(slot.tensor)), serial)
            after[slot] = state._replace(adapters={**state.adapters, name: adapter})
            before[slot] = before.get(slot, Adapted(keeps_on_cpu=state.keeps_on_cpu))
        _switch(modules, before, after, scales if name in scales or name in merged else None)
    return name


def activate(pipe: Any, adapters: str | Iterable[str] | Mapping[str, float]) -> None:
    """Merge exactly these adapters, each at its scale or at 1. With none, the weights are as they were."""
    scales = _checked(adapters) if isinstance(adapters, Mapping) else dict.fromkeys(_as_names(adapters), 1.0)
    with _lock:
        modules, states = _scan(pipe)
        _require_loaded(scales, states)
        _switch(modules, states, states, scales)


def delete(pipe: Any, names: str | Iterable[str] | None = None) -> None:
    """Take these adapters, or all, out of the weights, and free them."""
    with _lock:
        modules, states = _scan(pipe)
        removed = set(_names_in(states) if names is None else _as_names(names))
        _require_loaded(removed, states)
        merged = _scales_in(states)
        scales = {name: scale for name, scale in merged.items() if name not in removed}
        _switch(modules, states, _without(states, removed), None if scales == merged else scales)


def active(pipe: Any) -> dict[str, float]:
    """The merged adapters, each with its scale."""
    with _lock:
        return _scales_in(_scan(pipe)[1])


def loaded(pipe: Any) -> list[str]:
    """In the order of loading."""
    with _lock:
        return _names_in(_scan(pipe)[1])


def _scan(pipe: Any) -> tuple[list[nn.Module], _States]:
    if isinstance(pipe, nn.Module):
        raise SurestepError(f"expected a diffusers pipeline, not {type(pipe).__name__}")
    merging.roll_back()
    modules = [module for part in parts_of(pipe).values() for module in part.modules()]
    return modules, states_of(modules)


def _switch(
    modules: list[nn.Module], before: _States, after: _States, scales: dict[str, float] | None
) -> None:
    """Without `scales`, the weights stay as they are."""
    rewrite = []
    if scales is not None:
        after = {
            slot: state._replace(scales={name: scales[name] for name in state.adapters if name in scales})
            for slot, state in after.items()
        }
        rewrite = [slot for slot, state in after.items() if state.scales or before[slot].scales]
        merging.require_mergeable(rewrite, modules)
    merging.switch(before, after, rewrite)


def _without(states: _States, names: Collection[str]) -> _States:
    return {
        slot: state._replace(adapters={name: it for name, it in state.adapters.items() if name not in names})
        for slot, state in states.items()
    }


def _name_for(name: str | None, taken: list[str], hotswap: bool) -> str:
    if name in taken and not hotswap:
        raise SurestepError(f"an adapter named {name} is loaded already; choose another name, or delete it")
    if hotswap and taken and not name:
        raise SurestepError(f"hotswap=True needs the name of the adapter to replace: {', '.join(taken)}")
    return name or next(free for number in count() if (free := f"default_{number}") not in taken)


def _names_in(states: _States) -> list[str]:
    serials = {name: it.serial for state in states.values() for name, it in state.adapters.items()}
    return sorted(serials, key=serials.__getitem__)


def _scales_in(states: _States) -> dict[str, float]:
    scales = {name: scale for state in states.values() for name, scale in state.scales.items()}
    return {name: scales[name] for name in _names_in(states) if name in scales}


def _as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _checked(scales: Mapping[str, float]) -> dict[str, float]:
    for name, scale in scales.items():
        if not isinstance(scale, int | float) or not math.isfinite(scale):
            raise SurestepError(f"the scale of {name} must be a finite number, not {scale!r}")
    return dict(scales)


def _require_loaded(names: Iterable[str], states: _States) -> None:
    known = _names_in(states)
    if unknown := [str(name) for name in names if name not in known]:
        raise SurestepError(
            f"no adapter named {', '.join(unknown)}; loaded are: {', '.join(known) or 'none'}"
        )
