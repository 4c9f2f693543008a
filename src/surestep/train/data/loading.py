"""Read batches in worker processes, and account for the files that could not be read."""

import gc
import signal
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from surestep.train.config.settings import ClipSettings
from surestep.train.data.decoding import decode_clip
from surestep.train.data.schedule import Sample
from surestep.train.signals import DEFERRED

_ALLOWED_FAILURES, _ALLOWED_FAILURE_RATE = 10, 0.05
_STRETCHED = "has fewer frames than video_len, so some are repeated"
_ENLARGED = "is smaller than the clips, so it is upscaled"


class Batch(NamedTuple):
    clips: Tensor
    seeds: list[int]


class LoadedBatch(NamedTuple):
    """`pixels` is uint8 and channels-last, or `None` if some sample had no file that could be read."""

    pixels: Tensor | None
    seeds: list[int]
    failures: dict[str, str]
    notes: dict[str, str]

    def on(self, device: torch.device) -> Batch:
        assert self.pixels is not None
        return Batch(self.pixels.to(device).permute(0, 4, 1, 2, 3) / 127.5 - 1, self.seeds)


def read_batches(
    batches: Iterable[list[Sample]], settings: ClipSettings, workers: int
) -> Generator[LoadedBatch, None, None]:
    """Close it when done: the workers ignore the signals that the trainer defers."""
    loader = DataLoader(
        _Reader(settings),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_ignore_signals,
    )
    loaded_batches = iter(loader)
    try:
        yield from loaded_batches
    finally:
        if workers:
            loaded_batches._shutdown_workers()  # type: ignore[attr-defined]


class FileProblems:
    """Names each unreadable file once, and the first file of each warning."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log, self._clips = log, 0
        self._notes: set[str] = set()
        self.unreadable: set[str] = set()

    def note(self, loaded: LoadedBatch) -> None:
        self._clips += len(loaded.seeds)
        for path in sorted(loaded.failures.keys() - self.unreadable):
            self._log(f"Skipping {path}: {loaded.failures[path]}")
        for text in sorted(loaded.notes.keys() - self._notes):
            self._log(f"{loaded.notes[text]} {text}. Further such files are not reported.")
        self.unreadable.update(loaded.failures)
        self._notes.update(loaded.notes)

    @property
    def has_too_many_failures(self) -> bool:
        return len(self.unreadable) > _ALLOWED_FAILURES + _ALLOWED_FAILURE_RATE * self._clips


class _Reader(Dataset[LoadedBatch]):
    def __init__(self, settings: ClipSettings) -> None:
        self._settings = settings

    def __getitem__(self, samples: list[Sample]) -> LoadedBatch:
        clips, failures = [], {}
        notes: dict[str, str] = {}
        for sample in samples:
            for entry in sample.candidates:
                try:
                    decoded = decode_clip(entry, self._settings, sample.seed)
                except Exception as error:  # Decoders raise all sorts at a damaged file.
                    cause = error.__cause__ or error
                    failures[entry.path] = getattr(cause, "strerror", None) or str(cause)
                    continue
                clips.append(decoded.frames)
                applies = {_STRETCHED: decoded.is_stretched, _ENLARGED: decoded.is_enlarged}
                notes |= {text: entry.path for text, holds in applies.items() if holds}
                break
        gc.collect(1)  # PyAV's filter graphs are cycles, and hold frames of the source's size.
        pixels = (
            torch.from_numpy(np.ascontiguousarray(np.stack(clips))) if len(clips) == len(samples) else None
        )
        return LoadedBatch(pixels, [sample.seed for sample in samples], failures, notes)


def _unchanged(loaded: Any) -> Any:
    return loaded


def _ignore_signals(worker: int) -> None:
    """Ctrl-C and a scheduler's signals reach every process, and a worker's death would abort the saving."""
    for number in DEFERRED:
        signal.signal(number, signal.SIG_IGN)
