"""`tune`."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from rich.console import Console
from rich.progress import Progress

from surestep.errors import SurestepError
from surestep.runtime.api import trying_options
from surestep.runtime.profile import Profile
from surestep.runtime.support import require_support


def tune(pipe: Any, draw: Callable[[Any], Any], *, min_psnr: float) -> Profile:
    """Find the fastest settings that keep `draw`'s images within `min_psnr` dB of the exact ones.

    `draw(pipe)` runs a few of your prompts with fixed seeds, and returns the images or frames: PIL, or arrays
    or tensors from 0 to 1. Tuning takes about as long as 15 such runs, and leaves the pipeline as it was.
    Print the result, `.save(path)` it, or pass it to `accelerate` as `profile`.
    """
    if isinstance(min_psnr, bool) or not isinstance(min_psnr, Real) or not 0 < float(min_psnr) < math.inf:
        raise SurestepError(f"min_psnr must be a positive number of dB, such as 32, not {min_psnr!r}")
    if not callable(draw):
        raise SurestepError(f"draw must be a function of the pipeline, not a {type(draw).__name__}")
    require_support("tune")
    from surestep.runtime.attachment import denoisers_of
    from surestep.tuning.runs import Runs
    from surestep.tuning.tuner import Tuner

    with trying_options(pipe) as apply, Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        apply(None)
        if not (denoisers := denoisers_of(pipe)):
            raise SurestepError(
                "there is nothing to tune: no denoiser that surestep knows is being accelerated"
            )
        profile = Tuner(denoisers, Runs(lambda: draw(pipe), bar), apply, float(min_psnr)).tune()
        bar.update(bar.task_ids[0], completed=1, total=1)
    return profile
