"""Which of a denoiser's calls run whole, and which earlier call each of the others draws on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.runtime import conventions, patching
from surestep.runtime.dispatch import STAND_IN, ReplacedForward
from surestep.runtime.guards.opaque import REPLACED
from surestep.runtime.stats import Options, Stats
from surestep.runtime.step_cache import deep_cache, scope
from surestep.runtime.step_cache.strategies import Reuse, Run, reuse_for
from surestep.utils import arguments
from surestep.utils.context import set_to
from surestep.utils.signatures import by_name

_TIMESTEP_NAMES = ("timestep", "timesteps", "t")


class Plan(NamedTuple):
    is_full: Callable[[int], bool]
    # Of a UNet's cut: DeepCache's usual one, below the first layer.
    depth: int = 1


_override: ContextVar[Plan | None] = ContextVar("surestep_plan", default=None)


def planned(plan: Plan) -> AbstractContextManager[None]:
    """Follow `plan`, whatever the models' options say."""
    return set_to(_override, plan)


def plan_for(model: nn.Module, options: Options) -> Plan | None:
    plan, interval = _override.get(), options.step_cache
    if plan is None and interval is not None:
        plan = Plan(lambda step: step % interval == 0)
    return plan if plan is not None and conventions.is_denoiser(model) else None


@dataclass
class _Slot:
    """One of a step's calls, such as the half of guidance that has no prompt."""

    form: Any
    prompt: list[Tensor]
    reuse: Reuse
    is_current: bool = False

    def fits(self, form: Any, prompt: list[Tensor]) -> bool:
        pairs = zip(self.prompt, prompt, strict=True)
        return self.form == form and all(old is new or torch.equal(old, new) for old, new in pairs)


@dataclass
class _Progress:
    """One model's, through one generation. A step is a run of calls at one timestep."""

    timestep: float
    direction: float = 0.0
    step: int = 0
    calls: int = 0
    slots: dict[int, _Slot] = field(default_factory=dict)

    def move_to(self, timestep: float, plan: Plan) -> None:
        if timestep == self.timestep:
            return
        change, self.timestep, self.calls = timestep - self.timestep, timestep, 0
        if change * self.direction < 0:  # The pipeline has begun another pass.
            self.direction, self.step, self.slots = 0.0, 0, {}
            return
        self.direction, self.step = change, self.step + 1
        if plan.is_full(self.step):
            for slot in self.slots.values():
                slot.is_current = False


def run(
    model: nn.Module, args: Any, kwargs: Any, plan: Plan, call: Run, options: Options, stats: Stats
) -> Any:
    """`call` makes the model's own call. Where the cache cannot serve, that is all that happens."""

    def run_uncached(reason: str, is_error: bool = options.strict) -> Any:
        stats.fall_back("", f"has no step cache: it {reason}", is_error)
        return call({})

    if torch.is_grad_enabled():
        return run_uncached("may need gradients", is_error=False)
    if isinstance(kwargs.get(STAND_IN), ReplacedForward):
        return run_uncached(REPLACED)
    named, state = by_name(model, args, kwargs), scope.state()
    timestep = _timestep_in(named)
    if state is None:
        return run_uncached("was called outside a pipeline")
    if timestep is None:
        return run_uncached("was given no timestep")
    if reason := _why_not(model, named, plan, options):
        return run_uncached(reason)
    progress = state.setdefault(model, _Progress(timestep))
    progress.move_to(timestep, plan)
    place, progress.calls = progress.calls, progress.calls + 1
    # Out of the table while it runs: a call that raises leaves nothing to draw on.
    slot = progress.slots.pop(place, None)
    form = plan.depth, [(tensor.shape, tensor.dtype, tensor.device) for tensor in arguments.tensors_in(named)]
    prompt = arguments.tensors_in(named.get("encoder_hidden_states"))
    if slot is None or not slot.fits(form, prompt):
        slot = _Slot(form, prompt, reuse_for(model, plan.depth))
    output = slot.reuse.run_cached(call, progress.step) if slot.is_current else None
    if output is None:
        output = slot.reuse.run_full(call, progress.step)
    else:
        stats.cached_calls += 1
    slot.is_current, progress.slots[place] = True, slot
    return output


def why_never(model: nn.Module, options: Options) -> str | None:
    """What stands in the way of every call."""
    if patching.runs_other_forward(model):
        return REPLACED
    return _why_not(model, {}, Plan(bool), options)


def _why_not(model: nn.Module, named: dict[str, Any], plan: Plan, options: Options) -> str | None:
    if named.get("guess_mode"):
        return "weighs its outputs by their number in guess_mode"
    if isinstance(model, conventions.DENOISERS):
        return deep_cache.prepare(model, plan.depth, options.ignored)
    if conventions.is_parallel(model) and getattr(named.get("timestep"), "ndim", 0) > 1:
        return "sees only its own tokens' timesteps, so its processes might disagree"
    return conventions.why_calls_matter(model, named)


def _timestep_in(named: dict[str, Any]) -> float | None:
    value = next((named[name] for name in _TIMESTEP_NAMES if name in named), None)
    if isinstance(value, Tensor) and value.numel():
        return value.max().item()  # Tokens that are given, not generated, have timestep 0.
    return value if isinstance(value, int | float) else None
