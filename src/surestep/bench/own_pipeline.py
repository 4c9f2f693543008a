"""A user's own pipeline under one method. It runs in a process of its own."""

import pickle
from pathlib import Path
from typing import Any

from surestep.bench.measuring import steady_state_metrics
from surestep.bench.methods import accelerate_for, apply_method
from surestep.compare.scores import psnr_of, score
from surestep.generation import loading
from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup

_REPEATS = 2
# JSON has no infinity, which is what equal images give.
_SAME_PSNR = 100.0


class OwnPipelineBenchmark:
    def __init__(self, workload: str, device: str) -> None:
        self._clips: Any = None

    def measure(self, method: str, request: Request, reference: Path) -> dict[str, Any]:
        """The first method leaves its images in `reference`, and later ones are scored against those."""
        runner = Runner(Setup(request.model), lambda _: None)
        pipe, device = runner.load_plain(request), runner.device
        is_resident, is_ours = loading.fits(pipe, device), method not in ("eager", "compile")
        if is_resident or not is_ours:
            loading.place_plain(pipe, device, lambda _: None)

        def run() -> None:
            if self._clips is None and is_ours:
                accelerate_for(method, pipe, vram=None if is_resident else "auto")
            elif self._clips is None:
                apply_method(method, pipe, strict=False)
            self._clips = runner.run(request).clips

        metrics = steady_state_metrics(run, device, _REPEATS) | {"is_resident": is_resident}
        metrics["size"] = [*self._clips[0][0].size, len(self._clips[0]), len(self._clips)]
        metrics |= {"steps": runner.steps_of(request), "pipeline": type(pipe).__name__}
        if not reference.exists():
            reference.write_bytes(pickle.dumps(self._clips))
            return metrics
        clips = pickle.loads(reference.read_bytes())
        return metrics | {"psnr": min(psnr_of(score(clips, self._clips)), _SAME_PSNR)}
