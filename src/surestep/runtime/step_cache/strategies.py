"""What each denoiser keeps from a full step, and how it makes the next steps from that."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from surestep.models import spec_for
from surestep.runtime.dispatch import Invocation
from surestep.runtime.step_cache.deep_cache import FEATURES, StepCacheCut, skipped_blocks
from surestep.utils import arguments

# Makes a call of the model, under all its guards.
Run = Callable[[Invocation], Any]


class Strategy(Protocol):
    def run_full(self, run: Run, call: Invocation, step: int) -> Any: ...

    def run_cached(self, run: Run, call: Invocation, step: int) -> Any:
        """None if the model has to run in full after all."""


def strategy_for(model: nn.Module, depth: int) -> Strategy:
    spec = spec_for(model)
    if spec.step_cache == "taylorseer":
        return _Forecast()
    strategy = _DeepResiduals if spec.role == "controlnet" else _DeepFeatures
    return strategy(StepCacheCut(depth), skipped_blocks(model, depth))


class _DeepFeatures:
    def __init__(self, cut: StepCacheCut, skipped: tuple[nn.Module, ...]) -> None:
        self._cut, self._skipped = cut, skipped
        self._features: Tensor | None = None

    def run_full(self, run: Run, call: Invocation, step: int) -> Any:
        self._features = None  # Freed before the new ones are made.
        output, self._features = run(call._replace(forward=self._cut))
        return output

    def run_cached(self, run: Run, call: Invocation, step: int) -> Any:
        return run(Invocation(call.args, call.kwargs | {FEATURES: self._features}, self._cut, self._skipped))


class _DeepResiduals:
    """A ControlNet's. They only fill their places: a UNet that is cut as well never reads them."""

    def __init__(self, cut: StepCacheCut, skipped: tuple[nn.Module, ...]) -> None:
        self._cut, self._skipped = cut, skipped
        self._output: Any = None

    def run_full(self, run: Run, call: Invocation, step: int) -> Any:
        self._output = None
        output = run(call)
        self._output = arguments.map_tensors(Tensor.clone, output)  # Several ControlNets are summed in place.
        return output

    def run_cached(self, run: Run, call: Invocation, step: int) -> Any:
        outer = iter(run(call._replace(forward=self._cut, skipped=self._skipped))[0])
        return arguments.map_tensors(lambda kept: next(outer, kept).clone(), self._output)


class _Forecast:
    """A transformer's output, extrapolated by diffusers' TaylorSeer as in its lite mode.

    Its hooks are not used: they need a pipeline that names each call, and they outlive an aborted generation.
    """

    def __init__(self) -> None:
        self._state: Any = None
        self._output: Any = None

    def run_full(self, run: Run, call: Invocation, step: int) -> Any:
        # Not part of diffusers' public names, so only this option depends on where it lies.
        from diffusers.hooks.taylorseer_cache import TaylorSeerState

        output = run(call)
        self._output = None
        if arguments.is_all_floats(output):
            self._output = arguments.map_tensors(Tensor.clone, output)
            tensors = arguments.tensors_in(self._output)
            self._state = self._state or TaylorSeerState(taylor_factors_dtype=tensors[0].dtype)
            self._state.current_step = step
            self._state.update(tensors)
        return output

    def run_cached(self, run: Run, call: Invocation, step: int) -> Any:
        if self._output is None:
            return None
        self._state.current_step = step
        forecasts = iter(self._state.predict())
        output = arguments.map_tensors(lambda _: next(forecasts), self._output)
        return output if arguments.is_finite(output) else None
