"""Which steps to run in full: the schedules with the least error that an exact run predicts.

A cached step's error moves the latents in proportion to the step's length. How much the later steps amplify
that, no single run shows. So a `tilt` weighs early steps against late ones, and real runs choose among tilts.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from surestep.tuning.recording import Trajectory

Schedule = tuple[int, ...]


class Candidates:
    """For denoisers that take turns, whose steps are numbered end to end. Each one's first runs in full."""

    def __init__(self, trajectories: Sequence[Trajectory], extrapolates: Sequence[bool]) -> None:
        self._models = list(zip(trajectories, extrapolates, strict=True))
        self.starts = tuple(np.cumsum([0, *(len(own.timesteps) for own in trajectories)]).tolist())
        self.steps, self.fewest = self.starts[-1], len(trajectories)
        self._best = cache(self._search)

    def best(self, count: int, tilt: float) -> Schedule:
        """An error at the first step counts `exp(tilt)` times as much as one at the last."""
        return self._best(tilt)[count][1]

    def even(self, count: int) -> Schedule:
        return tuple(sorted({*self.starts[:-1], *(index * self.steps // count for index in range(count))}))

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """With one full step moved by one."""
        return [
            tuple(sorted({*schedule, step + move} - {step}))
            for step in schedule
            for move in (-1, 1)
            if step not in self.starts and step + move not in schedule and step + move < self.steps
        ]

    def _search(self, tilt: float) -> dict[int, tuple[float, Schedule]]:
        """By the number of full steps."""
        joined: dict[int, tuple[float, Schedule]] = {0: (0.0, ())}
        for start, (trajectory, extrapolates) in zip(self.starts, self._models, strict=False):
            numbers = start + np.arange(len(trajectory.timesteps))
            weights = _lengths(trajectory.timesteps) * np.exp(-tilt * numbers / self.steps)
            own, before, joined = _least_errors(_errors(trajectory.gram, weights, extrapolates)), joined, {}
            for count, (error, steps) in before.items():
                for more, (own_error, own_steps) in own.items():
                    option = error + own_error, (*steps, *(start + step for step in own_steps))
                    joined[count + more] = min(option, joined.get(count + more, option))
        return joined


def _lengths(timesteps: np.ndarray) -> np.ndarray:
    """The last step's end is not seen."""
    lengths = np.abs(np.diff(timesteps))
    return np.append(lengths, lengths[-1:] if len(lengths) else 1.0)


def _errors(gram: np.ndarray, weights: np.ndarray, extrapolates: bool) -> np.ndarray:
    """[a, b, c] is the error of the cached steps between the full steps b and c, where a came before b.

    A transformer extrapolates from a and b, unless b is the first. A UNet keeps what b has left.
    """
    size = len(gram)
    unit, errors = np.eye(size), np.full((size, size, size + 1), np.inf)
    for b in range(size):
        later = np.arange(b + 1, size)
        # Row i is the sum over the first i + 1 cached steps, as a combination of the exact outputs.
        kept = np.cumsum(weights[later, None] * (unit[b] - unit[later]), axis=0)
        reach = np.cumsum(weights[later] * (later - b))
        for a in range(max(b, 1)):
            slope = (unit[b] - unit[a]) / (b - a) if extrapolates and b else np.zeros(size)
            mix = kept + reach[:, None] * slope
            errors[a, b, b + 1] = 0
            errors[a, b, b + 2 :] = np.sqrt(np.maximum((mix @ gram * mix).sum(1), 0))
    return errors


def _least_errors(errors: np.ndarray) -> dict[int, tuple[float, Schedule]]:
    """For each number of full steps, by dynamic programming over the latest two."""
    size = len(errors)
    # [a, b]: the least error before b, where a and b are the latest full steps.
    totals = np.full((size, size), np.inf)
    totals[0, 0] = 0
    choices: list[np.ndarray] = []
    found = {}
    for count in range(1, size + 1):
        options = totals[:, :, None] + errors
        choices.append(options.argmin(0))
        reached = options.min(0)
        last = int(reached[:, size].argmin())
        steps = [last, size]
        for choice in reversed(choices[1:]):
            steps.insert(0, int(choice[steps[0], steps[1]]))
        found[count] = float(reached[last, size]), tuple(steps[:-1])
        totals = reached[:, :size]
    return found
