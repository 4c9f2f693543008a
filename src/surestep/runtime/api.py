"""`accelerate`, `restore` and `report`. They import the rewrites only where those are supported."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, TypeVar, get_args
from weakref import WeakKeyDictionary

import torch
from torch import nn

from surestep.errors import SurestepError
from surestep.ops.backend import forced_backend
from surestep.runtime.options import Attention, Options, Quantize
from surestep.runtime.profile import Profile, as_profile
from surestep.runtime.report import Fallback, Report
from surestep.runtime.support import why_unsupported
from surestep.utils.names import is_within, named_parts, parts_of

Target = TypeVar("Target")
_BACK_ON_THE_CPU = (
    'surestep: without vram, what it had placed is back on the CPU. Pass vram, or call to("cuda")'
)
# The arguments of the latest `accelerate` of each target.
_arguments: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class _Default(str):
    """Equals its text, but shows that the keyword was left out. One that is given wins over a profile."""


_EXACT: Any = _Default("exact")


def accelerate(
    target: Target,
    *,
    ignore: str | Iterable[str] = (),
    graphs: bool | Literal["auto"] = "auto",
    vram: int | str | None = None,
    quantize: Quantize | None = None,
    fp8: bool = False,
    attention: Attention = _EXACT,
    step_cache: int | None = None,
    profile: Profile | str | os.PathLike[str] | None = None,
    strict: bool = False,
    capturable: type | Iterable[type] = (),
) -> Target:
    """Make a diffusers pipeline or a module fast, in place, and return it. Call it again to change options.

    `ignore` names parts to leave alone, such as `"vae"` or `["text_encoder", "vae.encoder"]`. `graphs` says
    when to use CUDA graphs: `"auto"` does where launches dominate. `strict` raises where the default would
    fall back to diffusers' own code. `capturable` names your own classes of attention processor that a graph
    may replay: they only compute, from their arguments and their own attributes. `step_cache=3` runs the
    full denoiser only at every third step, which changes the image. So does `quantize`, which stores large
    matrices in `"fp8"` or `"int8"`; `"auto"` picks by the GPU. `fp8=True` means `quantize="fp8"`.
    So does `attention="8bit"`, which speeds up long attention. `profile` sets those three, unless they are
    given too: it is what `tune` returned, or its file.

    `vram` puts a pipeline on the GPU within a budget: `"auto"`, a size such as `"22GiB"`, or bytes. Weights
    that do not fit are streamed from host RAM, and the result is the same.
    """
    if os.environ.get("SURESTEP_DISABLE", "") not in ("", "0"):
        return _placed_by_diffusers(target, vram)
    options = _checked_options(graphs, _checked_format(quantize, fp8), step_cache, strict, capturable)
    if attention not in get_args(Attention):
        raise SurestepError(f'attention must be "exact" or "8bit", not {attention!r}')
    tuned = None if profile is None else as_profile(profile)
    lossy = {"quantize": options.quantize, "attention": attention, "step_cache": step_cache, "profile": tuned}
    if attention is _EXACT:
        attention = "exact" if tuned is None else tuned.attention
    options = replace(options, attention=attention, quantize=options.quantize or (tuned and tuned.quantize))
    forced_backend()
    ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    parts = named_parts(target)
    _warn_of_unknown(ignored, parts)
    if reason := why_unsupported():
        if strict:
            raise SurestepError(f"strict mode: {reason}")
        warnings.warn(f"surestep leaves every model as it is, since {reason}", stacklevel=1)
        return _placed_by_diffusers(target, vram)
    from surestep.runtime import attachment, budget, complaints, placement, postprocess
    from surestep.runtime.executors.graphs import Pool

    if vram is not None:
        limit = budget.parse_budget(vram)
        placement.require_placeable(parts)
    if placement.unplace(parts) and vram is None:
        warnings.warn(_BACK_ON_THE_CPU, stacklevel=2)
    attached, quantized_layers, pool = {}, 0, Pool()
    for name, model in attachment.named_models(target).items():
        if is_within(name, ignored):
            attachment.detach(model)
            continue
        prefix = f"{name}." if name else ""
        inner = tuple(other.removeprefix(prefix) for other in ignored if other.startswith(prefix))
        own = replace(options, ignored=inner)
        if tuned is not None and step_cache is None:
            own = tuned.options_for(name, own)
        quantized_layers += attachment.attach(model, own, pool)
        attached[name] = model, own
    if vram is not None:
        placement.place(parts, limit, ignored)
    complaints.complain(parts, attached, replace(options, ignored=ignored), quantized_layers, tuned)
    postprocess.attach(target)
    exact = {"ignore": ignored, "graphs": graphs, "vram": vram, "capturable": options.capturable}
    if isinstance(target, Hashable):  # A user's class that defines equality has no hash.
        _arguments[target] = exact | lossy | {"strict": strict}
    return target


@contextmanager
def trying_options(target: Any) -> Iterator[Callable[[Profile | None], None]]:
    """Yields a function that applies a profile in place of the user's lossy options, until the end."""
    from surestep.runtime import attachment, placement, postprocess
    from surestep.runtime.executors.graphs import Pool

    engines = {model: attachment.engine_of(model) for model in attachment.named_models(target).values()}
    before = {model: engine.options for model, engine in engines.items() if engine}
    arguments = _arguments.get(target) if isinstance(target, Hashable) else None
    if (arguments or {}).get("vram") is None and any(map(placement.is_placed, named_parts(target).values())):
        raise SurestepError("a part of the pipeline was placed by itself: pass vram for the whole pipeline")

    def apply(profile: Profile | None) -> None:
        changes: dict[str, Any] = {"quantize": None, "attention": _EXACT, "step_cache": None, "strict": False}
        accelerate(target, **(arguments or {}) | changes | {"profile": profile})

    try:
        yield apply
    finally:
        if arguments is not None:
            accelerate(target, **arguments)
        else:
            _forget_arguments(target)
            pool = Pool()
            for model in engines:
                if model in before:
                    attachment.attach(model, before[model], pool)
                else:
                    attachment.detach(model)
            postprocess.detach(target)


def _forget_arguments(target: Any) -> None:
    if isinstance(target, Hashable):
        _arguments.pop(target, None)


def restore(target: Target) -> Target:
    """Undo `accelerate` and `low_memory`, and free the memory that they held."""
    parts = parts_of(target)
    if why_unsupported():
        return target
    from surestep.runtime import attachment, patching, placement, postprocess

    if placement.unplace(parts):
        warnings.warn(_BACK_ON_THE_CPU, stacklevel=2)
    for part in parts.values():
        for module in part.modules():
            attachment.detach(module)
            patching.uninstall_everywhere(module)
    postprocess.detach(target)
    _forget_arguments(target)
    return target


def report(target: object) -> Report:
    """What runs fast, what does not, and why. Print it for a table."""
    parts = parts_of(target)
    if reason := why_unsupported():
        fallbacks = [Fallback(name, "", f"is left as it was, since {reason}") for name in parts]
        return Report(fallbacks=fallbacks, parts={own.part: Report(fallbacks=[own]) for own in fallbacks})
    from surestep.runtime.reporting import report_on

    return report_on(parts)


def _placed_by_diffusers(target: Any, vram: Any) -> Any:
    """Whoever passes `vram` relies on us to bring the model to the GPU."""
    if vram is not None and torch.cuda.is_available():
        if isinstance(target, nn.Module):
            target.cuda()
        else:
            target.enable_model_cpu_offload(gpu_id=torch.cuda.current_device())
    return target


def _warn_of_unknown(ignored: tuple[str, ...], parts: dict[str, nn.Module]) -> None:
    if not ignored:
        return
    names = {name for prefix, part in parts.items() for name, _ in part.named_modules(prefix=prefix)}
    if unknown := [name for name in ignored if name not in names]:
        known = ", ".join(sorted(name for name in names if name and "." not in name))
        warnings.warn(f"ignore matches no part: {', '.join(unknown)}. The parts are: {known}", stacklevel=3)


def _checked_format(quantize: Any, fp8: Any) -> Quantize | None:
    if fp8 not in (True, False, None):
        raise SurestepError(f"fp8 must be True or False, not {fp8!r}")
    if quantize not in (None, *get_args(Quantize)):
        raise SurestepError(f'quantize must be "fp8", "int8", "auto" or None, not {quantize!r}')
    if fp8 and quantize not in (None, "fp8"):
        raise SurestepError(f"fp8=True contradicts quantize={quantize!r}: give only one of them")
    return "fp8" if fp8 else quantize


def _checked_options(graphs: Any, quantize: Any, step_cache: Any, strict: bool, capturable: Any) -> Options:
    if graphs != "auto" and not isinstance(graphs, bool):
        raise SurestepError(f'graphs must be "auto", True or False, not {graphs!r}')
    if step_cache is not None and (
        isinstance(step_cache, bool) or not isinstance(step_cache, Integral) or step_cache < 1
    ):
        raise SurestepError(f"step_cache must be None or a whole number from 1, not {step_cache!r}")
    interval = None if step_cache is None or step_cache == 1 else int(step_cache)
    declared = tuple(capturable) if isinstance(capturable, Iterable) else (capturable,)
    if not all(isinstance(cls, type) for cls in declared):
        raise SurestepError(f"capturable takes classes of attention processor, not {capturable!r}")
    for cls in declared:
        if any(vars(base).get("__slots__") for base in cls.__mro__):
            raise SurestepError(
                f"{cls.__name__} cannot be capturable: a change to its __slots__ would be missed"
            )
    return Options((), graphs, strict, declared, interval, quantize)
