"""Run the same requests under each setting."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import torch

import surestep
from surestep.compare.scores import Clips, Score, difference, score

PLAIN = "diffusers"


class Media(NamedTuple):
    mime_type: str
    content: bytes


@dataclass
class Sample:
    """One request under one setting. Plain diffusers' has neither scores nor a difference."""

    seconds: float
    media: Media
    scores: list[Score] = field(default_factory=list)
    difference: Media | None = None


@dataclass
class Trial:
    setting: str
    first_seconds: float
    samples: list[Sample]
    peak_bytes: int | None
    report: str


def run_trials(
    pipe: Any,
    device: torch.device,
    runs: Sequence[Callable[[], Clips]],
    encode: Callable[[Clips], Media],
    settings: dict[str, dict[str, Any]],
    announce: Callable[[str], None],
) -> list[Trial]:
    """Plain diffusers first, and then `accelerate` with the options of each setting."""
    trials: list[Trial] = []
    references: list[Clips] = []
    for setting, options in ({PLAIN: None} | settings).items():
        if options is not None:
            surestep.accelerate(pipe, **options)
        announce(f"{setting}: warming up")
        first_seconds, _ = _timed(runs[0], device)
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        samples = []
        for index, run in enumerate(runs):
            announce(f"{setting}: {index + 1} of {len(runs)}")
            seconds, clips = _timed(run, device)
            if options is None:
                references.append(clips)
                samples.append(Sample(seconds, encode(clips)))
            else:
                pair = references[index], clips
                samples.append(Sample(seconds, encode(clips), score(*pair), encode(difference(*pair))))
        peak = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
        report = "" if options is None else str(surestep.report(pipe))
        trials.append(Trial(setting, first_seconds, samples, peak, report))
        surestep.restore(pipe)
    return trials


def _timed(run: Callable[[], Clips], device: torch.device) -> tuple[float, Clips]:
    torch.get_device_module(device).synchronize()
    start = perf_counter()
    clips = run()  # Bringing them to the host waits for the GPU.
    return perf_counter() - start, clips
