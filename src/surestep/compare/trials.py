"""Run the same requests under each setting."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

import surestep
from surestep.compare.scores import Clips, Score, difference, score
from surestep.errors import SurestepError
from surestep.ops import Format
from surestep.runtime.attachment import denoisers_of, named_models
from surestep.weights.quantize import is_quantized

PLAIN, EXACT = "diffusers", "surestep"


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
    is_idle: bool = False


def run_trials(
    pipe: Any,
    device: torch.device,
    runs: Sequence[Callable[[int | None], Clips]],
    encode: Callable[[Clips], Media],
    lossy_settings: dict[str, dict[str, Any]],
    steps: int | None,
    announce: Callable[[str], None],
    vram: str | None = None,
) -> list[Trial]:
    """Plain diffusers, the exact path, and `accelerate` with the options of each setting.

    A run takes a number of steps in place of its own `steps`. With `vram`, the pipeline comes on the CPU.
    """
    references: list[Clips] = []

    def run_trial(setting: str, options: dict[str, Any] | None, fewer_steps: int | None = None) -> Trial:
        if options is not None:
            surestep.accelerate(pipe, vram=vram, **options)
        announce(f"{setting}: warming up")
        first_seconds, _ = _timed(partial(runs[0], fewer_steps), device)
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        samples = []
        for index, run in enumerate(runs):
            announce(f"{setting}: {index + 1} of {len(runs)}")
            seconds, clips = _timed(partial(run, fewer_steps), device)
            if options is None:
                references.append(clips)
                samples.append(Sample(seconds, encode(clips)))
            else:
                pair = references[index], clips
                samples.append(Sample(seconds, encode(clips), score(*pair), encode(difference(*pair))))
        peak = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
        report = "" if options is None else str(surestep.report(pipe))
        trial = Trial(setting, first_seconds, samples, peak, report, bool(options) and not _is_lossy(pipe))
        restore_quietly(pipe)
        return trial

    with _offloaded(pipe, device) if vram and device.type == "cuda" else nullcontext():
        trials = {PLAIN: run_trial(PLAIN, None)}
    trials[EXACT] = run_trial(EXACT, {})
    for setting, options in lossy_settings.items():
        trials[setting] = run_trial(setting, options)
        if steps and not trials[setting].is_idle and (fewer := _full_steps(options, steps)) < steps:
            # Image-to-image refuses a number of steps of which its strength leaves none.
            with suppress(SurestepError):
                name = f"only {fewer} steps"
                trials[name] = trials.get(name) or run_trial(name, {}, fewer)
            restore_quietly(pipe)
    return list(trials.values())


def restore_quietly(pipe: Any) -> None:
    """The next trial places the pipeline again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "surestep: without vram")
        surestep.restore(pipe)


@contextmanager
def _offloaded(pipe: Any, device: torch.device) -> Iterator[None]:
    """What diffusers has in place of `vram`."""
    pipe.enable_model_cpu_offload(device=device)
    yield
    pipe.remove_all_hooks()
    pipe.to("cpu", silence_dtype_warnings=True)


def _is_lossy(pipe: Any) -> bool:
    """Whether a step was cached, or attention or a weight is quantized."""
    records = [engine.stats for _, engine in denoisers_of(pipe).values()]
    return any(stats.cached_calls or isinstance(stats.attention, Format) for stats in records) or any(
        is_quantized(layer) for model in named_models(pipe).values() for layer in model.modules()
    )


def _full_steps(options: dict[str, Any], steps: int) -> int:
    """At least two, which every scheduler takes."""
    share = (
        options["profile"].share_of_full_steps if "profile" in options else 1 / options.get("step_cache", 1)
    )
    return max(2, math.ceil(round(steps * share, 6)))


def _timed(run: Callable[[], Clips], device: torch.device) -> tuple[float, Clips]:
    torch.get_device_module(device).synchronize()
    start = perf_counter()
    clips = run()  # Bringing them to the host waits for the GPU.
    return perf_counter() - start, clips
