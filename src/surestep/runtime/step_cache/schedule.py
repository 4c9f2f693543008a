"""Which of a denoiser's calls run in full, and which earlier call each of the others draws on."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.models import spec_for
from surestep.runtime import patching
from surestep.runtime.dispatch import Invocation
from surestep.runtime.guards import calls
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.runtime.step_cache import deep_cache, scope
from surestep.runtime.step_cache.strategies import Run, Strategy, strategy_for
from surestep.utils import arguments
from surestep.utils.context import set_to
from surestep.utils.reasons import REPLACED, Code, Reason
from surestep.utils.signatures import by_name

_FEWEST_FULL_STEPS = 3


class Plan(NamedTuple):
    is_full: Callable[[int], bool]
    # Of a UNet's cut: DeepCache's usual one, below the first layer.
    depth: int = 1
    # Given the pipeline's number of steps at the start of a generation, the plan to follow in its place.
    for_steps: Callable[[int], "Plan | None"] = lambda steps: None


_override: ContextVar[Plan | Mapping[nn.Module, Plan] | None] = ContextVar("surestep_plan", default=None)


def planned(plan: Plan | Mapping[nn.Module, Plan]) -> AbstractContextManager[None]:
    """Follow `plan`, or each model's own, whatever the models' options say."""
    return set_to(_override, plan)


def plan_for(model: nn.Module, options: Options) -> Plan | None:
    if not spec_for(model).step_cache:
        return None
    if (plan := _override.get()) is not None:
        return plan if isinstance(plan, Plan) else plan.get(model)
    if options.full_steps is not None:
        return _tuned_plan(options.full_steps, *options.tuned_steps)
    return None if options.step_cache is None else _regular_plan(options.step_cache)


def _regular_plan(interval: int) -> Plan:
    def warn_of_few(steps: int) -> None:
        if steps > 1 and (full := -(-steps // interval)) < _FEWEST_FULL_STEPS:
            warnings.warn(
                f"surestep: step_cache={interval} runs only {full} of {steps} steps in full, which may spoil "
                "the image. Lower it, or let surestep.tune choose the steps",
                stacklevel=1,
            )

    return Plan(lambda step: step % interval == 0, for_steps=warn_of_few)


def _tuned_plan(full_steps: tuple[int, ...], pipeline_steps: int | None, own_steps: int) -> Plan:
    def for_steps(steps: int) -> Plan | None:
        if pipeline_steps in (None, steps):
            return None
        warnings.warn(
            f"surestep: the profile was tuned for {pipeline_steps} steps, not {steps}, so every step runs in "
            "full. Tune again with this number of steps",
            stacklevel=1,
        )
        return Plan(lambda step: True)

    return Plan(lambda step: step in full_steps or step >= own_steps, for_steps=for_steps)


@dataclass
class _Slot:
    """One of a step's calls, such as the half of guidance that has no prompt."""

    form: Any
    prompt: list[Tensor]
    strategy: Strategy
    is_current: bool = False

    def fits(self, form: Any, prompt: list[Tensor]) -> bool:
        pairs = zip(self.prompt, prompt, strict=True)
        return self.form == form and all(old is new or torch.equal(old, new) for old, new in pairs)


@dataclass
class _Progress:
    """One model's, through one generation. A step is a run of calls at one timestep."""

    timestep: float
    plan: Plan
    direction: float = 0.0
    step: int = 0
    calls: int = 0
    slots: dict[int, _Slot] = field(default_factory=dict)

    def move_to(self, timestep: float) -> None:
        if timestep == self.timestep:
            return
        change, self.timestep, self.calls = timestep - self.timestep, timestep, 0
        if change * self.direction < 0:  # The pipeline has begun another pass.
            self.direction, self.step, self.slots = 0.0, 0, {}
            return
        self.direction, self.step = change, self.step + 1
        if self.plan.is_full(self.step):
            for slot in self.slots.values():
                slot.is_current = False


def run(model: nn.Module, call: Invocation, plan: Plan, guarded: Run, options: Options, stats: Stats) -> Any:
    """`guarded` makes a call of the model. Where the cache cannot serve, it is given `call` as it is."""

    def run_uncached(reason: Reason) -> Any:
        stats.fall_back("", reason.after("has no step cache: it"), options.strict)
        return guarded(call)

    if torch.is_grad_enabled():
        return run_uncached(Reason("may need gradients", Code.NEEDS_GRADIENTS))
    if call.is_replaced:
        return run_uncached(REPLACED)
    named, state = by_name(model, call.args, call.kwargs), scope.state()
    inputs = spec_for(model).inputs_of(model, named)
    timestep = as_number(timesteps := named.get(inputs.timestep))
    if state is None:
        return run_uncached(Reason("was called outside a pipeline"))
    if timestep is None:
        return run_uncached(Reason("was given no timestep"))
    if named.get("guess_mode"):
        return run_uncached(Reason("weighs its outputs by their number in guess_mode"))
    if calls.is_parallel(model) and getattr(timesteps, "ndim", 0) > 1:
        return run_uncached(Reason("sees only its own tokens' timesteps, so its processes might disagree"))
    if reason := _why_not(model, call, plan, options):
        return run_uncached(reason)
    if (progress := state.get(model)) is None:
        steps = scope.pipeline_steps()
        progress = state[model] = _Progress(timestep, (steps and plan.for_steps(steps)) or plan)
    progress.move_to(timestep)
    place, progress.calls = progress.calls, progress.calls + 1
    # Out of the table while it runs: a call that raises leaves nothing to draw on.
    slot = progress.slots.pop(place, None)
    form = plan.depth, [(tensor.shape, tensor.dtype, tensor.device) for tensor in arguments.tensors_in(named)]
    prompt = arguments.tensors_in(named.get(inputs.prompt))
    if slot is None or not slot.fits(form, prompt):
        slot = _Slot(form, prompt, strategy_for(model, plan.depth))
    output = slot.strategy.run_cached(guarded, call, progress.step) if slot.is_current else None
    if output is None:
        output = slot.strategy.run_full(guarded, call, progress.step)
    else:
        stats.cached_calls += 1
    slot.is_current, progress.slots[place] = True, slot
    return output


def why_never(model: nn.Module, options: Options) -> Reason | None:
    """What stands in the way of every call."""
    if not spec_for(model).step_cache:
        return Reason(f"is a {type(model).__name__}, which has none")
    if patching.runs_other_forward(model):
        return REPLACED
    return _why_not(model, Invocation((), {}), Plan(bool), options)


def _why_not(model: nn.Module, call: Invocation, plan: Plan, options: Options) -> Reason | None:
    if spec_for(model).step_cache == "taylorseer":
        return calls.why_calls_matter(model, call)
    obstacle = deep_cache.prepare(model, plan.depth, options.ignored)
    return Reason(obstacle) if obstacle else None


def as_number(timestep: Any) -> float | None:
    if isinstance(timestep, Tensor) and timestep.numel():
        return timestep.max().item()  # Tokens that are given, not generated, have timestep 0.
    return timestep if isinstance(timestep, int | float) else None
