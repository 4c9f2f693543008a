"""Record how each denoiser's output changes from step to step in an exact run."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surestep.models import spec_for
from surestep.runtime.step_cache import schedule, scope
from surestep.utils.arguments import tensors_in
from surestep.utils.signatures import by_name

# Of each output. Its inner products need no more.
_SAMPLED = 2**14


class Trajectory(NamedTuple):
    """One model's steps, over all of a run's generations."""

    # Of the scheduler, if a pipeline made the calls.
    pipeline_steps: int | None
    timesteps: np.ndarray
    # The inner products of the outputs at each two steps.
    gram: np.ndarray


class _Generation(NamedTuple):
    pipeline_steps: int | None
    timesteps: list[float]
    outputs: list[list[Tensor]]


class Recording:
    def __init__(self) -> None:
        # In the order of the models' first calls.
        self._generations: dict[str, list[_Generation]] = {}

    @contextmanager
    def of(self, models: Mapping[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, model in models.items():
                hooks.enter_context(model.register_forward_hook(partial(self._note, name), with_kwargs=True))
            yield

    def trajectories(self) -> dict[str, Trajectory]:
        """Empty if the generations differ in their number of steps, since one schedule must serve all."""
        found = {}
        for name, generations in self._generations.items():
            if len({(own.pipeline_steps, len(own.timesteps)) for own in generations}) > 1:
                return {}
            gram = np.sum([_gram(own.outputs) for own in generations], axis=0)
            found[name] = Trajectory(generations[0].pipeline_steps, np.array(generations[0].timesteps), gram)
        return found

    def _note(self, name: str, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        named, state = by_name(model, args, kwargs), scope.state()
        timestep = schedule.as_number(named.get(spec_for(model).inputs_of(model, named).timestep))
        if state is None or timestep is None:
            return
        own = state.get((self, name))
        if own is None or _turns_back(own.timesteps, timestep):
            own = state[self, name] = _Generation(scope.pipeline_steps(), [], [])
            self._generations.setdefault(name, []).append(own)
        if own.timesteps[-1:] != [timestep]:
            own.timesteps.append(timestep)
            own.outputs.append([])
        own.outputs[-1] += [_sample_of(tensor) for tensor in tensors_in(output)[:1]]


def _turns_back(timesteps: list[float], timestep: float) -> bool:
    return len(timesteps) > 1 and (timestep - timesteps[-1]) * (timesteps[-1] - timesteps[-2]) < 0


def _sample_of(tensor: Tensor) -> Tensor:
    """With an odd stride, which meets every channel."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1].to("cpu", torch.float32, copy=True)


def _gram(outputs: list[list[Tensor]]) -> np.ndarray:
    """Of what all steps have: guidance may end before the last."""
    rows = [torch.cat([torch.empty(0), *calls]) for calls in outputs]
    length = min(map(len, rows))
    matrix = torch.stack([row[:length] for row in rows]).double()
    return (matrix @ matrix.T).numpy()
