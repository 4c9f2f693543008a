"""Say at once when `accelerate` or one of its options will have no effect, and why."""

import warnings
from collections.abc import Iterator, Mapping

from torch import nn

from surestep.blocks.projections import ATTENTION
from surestep.errors import SurestepError
from surestep.models import spec_for
from surestep.runtime import attachment, quantizing
from surestep.runtime.guards import coverage
from surestep.runtime.options import Options
from surestep.runtime.profile import Profile
from surestep.runtime.step_cache import schedule
from surestep.utils.names import is_within

# By name. The options are each model's own.
Attached = Mapping[str, tuple[nn.Module, Options]]
_DENOISER_PARTS = ("unet", "transformer", "transformer_2", "unconditional_transformer", "prior")


def complain(
    parts: Mapping[str, nn.Module],
    attached: Attached,
    options: Options,
    quantized_layers: int,
    profile: Profile | None,
) -> None:
    """One warning holds all the problems. Under `strict`, a lossy option with nothing to act on raises."""
    denoisers = {name: pair for name, pair in attached.items() if spec_for(pair[0]).is_denoiser}
    disabled = [
        f"{name or 'the model'} gets no speed-up, since it {cause}"
        for name, (model, _) in attached.items()
        if (cause := spec_for(model).why_disabled)
    ]
    encoders = {name: pair for name, pair in attached.items() if spec_for(pair[0]).role == "text_encoder"}
    errors = []
    if options.step_cache and not denoisers:
        errors.append("step_cache has no effect: no denoiser that surestep knows is being accelerated")
    if options.attention == "8bit" and not denoisers:
        errors.append('attention="8bit" has no effect: no denoiser that surestep knows is being accelerated')
    if options.quantize and not quantized_layers:
        errors.append(
            f'quantize="{options.quantize}" has no effect: {_why_not_quantized(denoisers or encoders)}'
        )
    if errors and options.strict:
        raise SurestepError(f"strict mode: {errors[0]}")
    problems = [
        *disabled,
        *_generic_denoisers(denoisers),
        *_slow_denoisers(parts, denoisers, options),
        *errors,
        *(_unquantized(denoisers) if quantized_layers else ()),
        *_idle_options(attached, options),
    ]
    if profile and (
        mismatches := profile.mismatches({name: model for name, (model, _) in denoisers.items()})
    ):
        problems.append(f"the profile's bound may not hold, since {', and '.join(mismatches)}: tune again")
    if problems:
        warnings.warn(f"surestep: {'; '.join(problems)}", stacklevel=3)


def _generic_denoisers(denoisers: Attached) -> Iterator[str]:
    for name, (model, _) in denoisers.items():
        if cause := spec_for(model).why_generic:
            yield f"{name or 'the model'} has no rewrite and is compiled, since {cause}"


def _slow_denoisers(parts: Mapping[str, nn.Module], denoisers: Attached, options: Options) -> Iterator[str]:
    for name, (model, own) in denoisers.items():
        if reason := coverage.why_no_speedup(model, own):
            yield f"{name or 'the model'} gets no speed-up, since it {reason}"
    for name in _DENOISER_PARTS:
        part = parts.get(name)
        if part is not None and not is_within(name, options.ignored) and not attachment.models_in(part):
            if attachment.is_compiled_wrapper(part):
                yield f"{name} gets no speed-up, since torch.compile has wrapped it: use one of the two"
            else:
                yield f"{name} gets no speed-up, since it is a {type(part).__name__}, {coverage.NO_BLOCKS}"


def _why_not_quantized(models: Attached) -> str:
    causes = [f"{name or 'the model'} {quantizing.why_none(model)}" for name, (model, _) in models.items()]
    return ", and ".join(causes) or "no denoiser that surestep knows is being accelerated"


def _unquantized(denoisers: Attached) -> Iterator[str]:
    for name, (model, _) in denoisers.items():
        if obstacle := quantizing.why_not(model):
            yield f"{name} cannot be quantized: {obstacle}"


def _idle_options(attached: Attached, options: Options) -> Iterator[str]:
    models = [model for model, _ in attached.values()]
    obstacles = {
        name or "the model": schedule.why_never(model, own)
        for name, (model, own) in attached.items()
        if (options.step_cache or own.full_steps) and spec_for(model).is_denoiser
    }
    if obstacles and all(obstacles.values()):
        yield "step_cache has no effect: " + ", and ".join(f"{name} {why}" for name, why in obstacles.items())
    specs = map(spec_for, models)
    if options.graphs is True and all(
        each.graph_limit is None and each.executor != "compiled" for each in specs
    ):
        yield "graphs=True has no effect: causal VAEs and some transformers take no CUDA graph"
    if options.capturable:
        layers = (layer for model in models for layer in model.modules() if isinstance(layer, ATTENTION))
        if not any(type(layer.processor) in options.capturable for layer in layers):
            names = ", ".join(cls.__name__ for cls in options.capturable)
            yield f"capturable has no effect so far: no attention layer has the processor {names}"
