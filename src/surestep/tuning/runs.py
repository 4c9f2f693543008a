"""Run a user's `draw`, score it against the exact images, and keep count of the time spent."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from rich.progress import Progress

from surestep.errors import SurestepError
from surestep.tuning import images

# In exact runs.
BUDGET = 15
# Kernels that add in any order stay above this. Another seed falls far below.
_SAME_SEED_PSNR = 40


class Result(NamedTuple):
    psnr: float
    seconds: float


class Runs:
    def __init__(self, draw: Callable[[], Any], progress: Progress) -> None:
        self._draw, self._progress = draw, progress
        self._task = progress.add_task("tuning", total=BUDGET)
        self.exact_seconds = 0.0
        self.spent = 0.0

    def take_reference(self) -> None:
        self._reference = images.pixels_of(self._draw())
        images.require_unit_range(self._reference)
        self._spend(1)

    def time_exact_path(self, min_psnr: float) -> None:
        """The first of two runs captures the graphs."""
        if (psnr := self.run().psnr) < min(min_psnr, _SAME_SEED_PSNR):
            raise SurestepError(
                f"two exact runs of draw are only {psnr:.1f} dB alike: make a generator with a fixed seed "
                "within draw, and pass it to the pipeline"
            )
        self.exact_seconds = self.run().seconds

    def run(self) -> Result:
        start = perf_counter()
        pixels = images.pixels_of(self._draw())  # Bringing them to the host waits for the GPU.
        seconds = perf_counter() - start
        self._spend(seconds / (self.exact_seconds or seconds))
        return Result(images.psnr(pixels, self._reference), seconds)

    def _spend(self, exact_runs: float) -> None:
        self.spent += exact_runs
        self._progress.update(self._task, completed=min(self.spent, BUDGET - 0.1))
