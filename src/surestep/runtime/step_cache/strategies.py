"""What each kind of denoiser keeps from a whole step, and how it makes the next steps from that."""

from collections.abc import Callable
from typing import Any, Protocol

from diffusers import ControlNetModel
from torch import Tensor, nn

from surestep.runtime import conventions
from surestep.runtime.dispatch import STAND_IN
from surestep.runtime.step_cache.deep_cache import FEATURES, StepCacheCut
from surestep.utils import arguments

# Makes the model's call, under all its guards, with some more keyword arguments.
Run = Callable[[dict[str, Any]], Any]


class Reuse(Protocol):
    def run_full(self, run: Run, step: int) -> Any: ...

    def run_cached(self, run: Run, step: int) -> Any:
        """None if the model has to run whole after all."""


def reuse_for(model: nn.Module, depth: int) -> Reuse:
    if isinstance(model, ControlNetModel):
        return _DeepResiduals(StepCacheCut(depth))
    return _DeepFeatures(StepCacheCut(depth)) if isinstance(model, conventions.DENOISERS) else _Forecast()


class _DeepFeatures:
    def __init__(self, cut: StepCacheCut) -> None:
        self._cut = cut
        self._features: Tensor | None = None

    def run_full(self, run: Run, step: int) -> Any:
        self._features = None  # Freed before the new ones are made.
        output, self._features = run({STAND_IN: self._cut})
        return output

    def run_cached(self, run: Run, step: int) -> Any:
        return run({STAND_IN: self._cut, FEATURES: self._features})


class _DeepResiduals:
    """A ControlNet's. They only fill their places: a UNet that is cut as well never reads them."""

    def __init__(self, cut: StepCacheCut) -> None:
        self._cut = cut
        self._output: Any = None

    def run_full(self, run: Run, step: int) -> Any:
        self._output = None
        output = run({})
        self._output = arguments.map_tensors(Tensor.clone, output)  # Several ControlNets are summed in place.
        return output

    def run_cached(self, run: Run, step: int) -> Any:
        outer = iter(run({STAND_IN: self._cut})[0])
        return arguments.map_tensors(lambda kept: next(outer, kept).clone(), self._output)


class _Forecast:
    """A transformer's output, extrapolated by diffusers' TaylorSeer as in its lite mode.

    Its hooks are not used: they need a pipeline that names each call, and they outlive an aborted generation.
    """

    def __init__(self) -> None:
        self._state: Any = None
        self._output: Any = None

    def run_full(self, run: Run, step: int) -> Any:
        # Not part of diffusers' public names, so only this option depends on where it lies.
        from diffusers.hooks.taylorseer_cache import TaylorSeerState

        output = run({})
        self._output = None
        if arguments.is_all_floats(output):
            self._output = arguments.map_tensors(Tensor.clone, output)
            tensors = arguments.tensors_in(self._output)
            self._state = self._state or TaylorSeerState(taylor_factors_dtype=tensors[0].dtype)
            self._state.current_step = step
            self._state.update(tensors)
        return output

    def run_cached(self, run: Run, step: int) -> Any:
        if self._output is None:
            return None
        self._state.current_step = step
        forecasts = iter(self._state.predict())
        output = arguments.map_tensors(lambda _: next(forecasts), self._output)
        return output if arguments.is_finite(output) else None
