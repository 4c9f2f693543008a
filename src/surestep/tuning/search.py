"""Find few full steps that keep the bound. Predictions only propose; a real run decides."""

from collections.abc import Callable
from functools import partial

from surestep.tuning.candidates import Candidates, Schedule

# On trained models a transformer did best near 0, and a UNet above 2 or with even steps.
_FIRST_TILTS, _OTHER_TILTS = (0.0, 3.0), (1.0, -1.0, 2.0, 5.0)
# In dB. Further below the bound, moving single steps is not worth its runs.
_REACH = 4


class Search:
    def __init__(
        self,
        candidates: Candidates,
        psnr_of: Callable[[Schedule], float],
        min_psnr: float,
        has_time: Callable[[], bool],
    ) -> None:
        self._candidates, self._run, self._bound, self._has_time = candidates, psnr_of, min_psnr, has_time
        self._scores: dict[Schedule, float] = {}
        self._shape: Callable[[int], Schedule] = candidates.even

    def fewest_steps(self) -> Schedule | None:
        """None if every step must run in full."""
        own = self._candidates
        if own.steps <= own.fewest:
            return None
        start = max(own.fewest, own.steps // 3)
        shapes: list[Callable[[int], Schedule]] = [partial(own.best, tilt=tilt) for tilt in _FIRST_TILTS]
        self._shape = max([*shapes, own.even], key=lambda shape: self._score(shape(start)))
        failing = start if self._best() is None else own.fewest - 1
        while self._has_time() and self._count() - failing > 1:
            middle = (failing + self._count()) // 2
            if self._score(self._shape(middle)) < self._bound:
                failing = middle
        while self._count() > own.fewest and self._reaches_bound(self._count() - 1):
            pass
        return self._best()

    def with_more_steps(self, schedule: Schedule, more: int) -> Schedule | None:
        count = len(schedule) + more
        return self._shape(count) if count < self._candidates.steps else None

    def _reaches_bound(self, count: int) -> bool:
        """Try the other shapes, and then climb from the best by moving one step at a time."""
        own = self._candidates
        others = [own.best(count, tilt) for tilt in (*_FIRST_TILTS, *_OTHER_TILTS)]
        while self._has_time():
            tried = [each for each in self._scores if len(each) == count]
            best = max(tried, key=self._scores.__getitem__, default=None)
            near = own.neighbours(best) if best and self._scores[best] > self._bound - _REACH else []
            untried = [each for each in (self._shape(count), *others, *near) if each not in self._scores]
            if not untried:
                break
            if self._score(untried[0]) >= self._bound:
                return len(untried[0]) <= count
        return False

    def _score(self, schedule: Schedule) -> float:
        if schedule not in self._scores:
            self._scores[schedule] = self._run(schedule)
        return self._scores[schedule]

    def _best(self) -> Schedule | None:
        passing = [
            schedule
            for schedule, psnr in self._scores.items()
            if psnr >= self._bound and len(schedule) < self._candidates.steps
        ]
        return min(passing, key=lambda schedule: (len(schedule), -self._scores[schedule]), default=None)

    def _count(self) -> int:
        return len(self._best() or range(self._candidates.steps))
