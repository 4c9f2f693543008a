"""Choose the full steps on the exact weights, then add 8-bit matmuls and attention where they are faster."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import nn

from surestep.models import spec_for
from surestep.ops.quantized_attention import has_attention_kernel
from surestep.runtime import quantizing
from surestep.runtime.engine import Engine
from surestep.runtime.options import Quantize
from surestep.runtime.profile import Profile, TunedModel
from surestep.runtime.step_cache import schedule as schedules
from surestep.tuning.candidates import Candidates, Schedule
from surestep.tuning.recording import Recording, Trajectory
from surestep.tuning.runs import BUDGET, Result, Runs
from surestep.tuning.search import Search

# In exact runs: kept back from the search for the final check, and for each 8-bit option.
_FOR_THE_CHECK, _FOR_AN_OPTION = 1.5, 2
# An 8-bit option must save this much to be worth its error.
_LEAST_GAIN = 1.03


class Tuner:
    def __init__(
        self,
        models: Mapping[str, tuple[nn.Module, Engine]],
        runs: Runs,
        apply: Callable[[Profile], None],
        min_psnr: float,
    ) -> None:
        """The models are the denoisers and ControlNets, on the exact path."""
        self._models = {name: model for name, (model, _) in models.items()}
        self._engines = {name: engine for name, (_, engine) in models.items()}
        self._runs, self._apply, self._bound = runs, apply, min_psnr
        self._trajectories: dict[str, Trajectory] = {}
        self._denoisers: list[str] = []

    def tune(self) -> Profile:
        self._run_exact_path()
        formats = self._formats()
        has_kernel = any(
            has_attention_kernel(self._device, _dtype_of(model)) for model in self._models.values()
        )
        limit = BUDGET - _FOR_THE_CHECK - _FOR_AN_OPTION * (len(formats) + has_kernel)
        trajectories = [self._trajectories[name] for name in self._denoisers]
        extrapolates = [spec_for(self._models[name]).step_cache == "taylorseer" for name in self._denoisers]
        candidates = Candidates(trajectories, extrapolates)
        search = Search(candidates, self._psnr_of, self._bound, lambda: self._runs.spent < limit)
        schedule = search.fewest_steps()
        best = self._exact
        if schedule is not None:
            self._apply(cached := self._profile(self._exact, schedule))
            self._runs.run()  # The graphs are captured anew.
            best = self._checked(cached, self._runs.run()) or best
        for quantize in formats:
            best = self._in_8_bits(replace(self._exact, quantize=quantize), schedule, search, best) or best
        if has_kernel:
            options = replace(self._exact, quantize=best.quantize, attention="8bit")
            best = self._in_8_bits(options, schedule, search, best) or best
        return best

    def _run_exact_path(self) -> None:
        recording = Recording()
        with recording.of(self._models):
            self._runs.take_reference()
        self._runs.time_exact_path(self._bound)
        self._trajectories = {
            name: trajectory
            for name, trajectory in recording.trajectories().items()
            if not schedules.why_never(self._models[name], self._engines[name].options)
        }
        self._denoisers = [
            name for name in self._trajectories if spec_for(self._models[name]).role == "denoiser"
        ]
        devices = [engine.stats.device for engine in self._engines.values() if engine.stats.device]
        self._device = devices[0] if devices else torch.device("cpu")
        self._exact = Profile(
            None,
            {name: TunedModel.of(model) for name, model in self._models.items()},
            next((self._trajectories[name].pipeline_steps for name in self._denoisers), None),
            self._bound,
            None,
            self._runs.exact_seconds,
            self._runs.exact_seconds,
            torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "a CPU",
        )

    def _formats(self) -> list[Quantize]:
        found = (
            quantize
            for name, model in self._models.items()
            for quantize in quantizing.fast_formats(model, self._engines[name].options, self._device)
        )
        return list(dict.fromkeys(found))

    def _psnr_of(self, schedule: Schedule) -> float:
        """A schedule that no call followed counts as a failure."""
        before = self._cached_calls()
        psnr = self._run_with(self._profile(self._exact, schedule)).psnr
        return psnr if self._cached_calls() > before else -math.inf

    def _in_8_bits(
        self, options: Profile, schedule: Schedule | None, search: Search, rival: Profile
    ) -> Profile | None:
        """Its error may have to be made up for by more full steps."""
        self._apply(options)
        result, more = self._run_with(self._profile(options, schedule)), 1
        while result.psnr < self._bound:
            if schedule is None or self._runs.spent > BUDGET - 1:
                return None
            schedule, more = search.with_more_steps(schedule, more), 2 * more
            result = self._run_with(self._profile(options, schedule))
            if result.seconds * _LEAST_GAIN > rival.seconds:
                return None
        profile = self._profile(options, schedule)
        result = self._run_with(profile)  # The first run has compiled the kernels.
        return self._checked(profile, result) if result.seconds * _LEAST_GAIN < rival.seconds else None

    def _checked(self, profile: Profile, result: Result) -> Profile | None:
        if result.psnr < self._bound:
            return None
        return replace(profile, psnr=result.psnr if result.psnr < math.inf else None, seconds=result.seconds)

    def _run_with(self, profile: Profile) -> Result:
        """With its steps, and without losing the graphs, as applying it would."""
        plans = {
            self._models[name]: schedules.Plan(model.full_steps.__contains__)
            for name, model in profile.models.items()
            if model.full_steps is not None
        }
        with schedules.planned(plans):
            return self._runs.run()

    def _profile(self, options: Profile, schedule: Schedule | None) -> Profile:
        models, start = dict(self._exact.models), 0
        for name in self._denoisers if schedule else ():
            steps = len(self._trajectories[name].timesteps)
            own = tuple(step - start for step in schedule or () if start <= step < start + steps)
            models[name] = replace(models[name], steps=steps, full_steps=own)
            start += steps
        # A ControlNet shares its denoiser's full steps if the two count alike.
        for name, trajectory in self._trajectories.items():
            if schedule and len(self._denoisers) == 1 and len(trajectory.timesteps) == start:
                models[name] = replace(models[name], steps=start, full_steps=schedule)
        return replace(options, models=models)

    def _cached_calls(self) -> int:
        return sum(engine.stats.cached_calls for engine in self._engines.values())


def _dtype_of(model: nn.Module) -> torch.dtype:
    """Small layers may be kept in fp32."""
    return max(model.parameters(), key=torch.numel).dtype
