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
from surestep.train.data.cutting import cut_clip
from surestep.train.data.schedule import Ticket

_FORGIVEN_FILES, _FORGIVEN_SHARE = 10, 0.05
_STRETCHED = "has fewer frames than video_len, so some are repeated"
_ENLARGED = "is smaller than the clips, so it is upscaled"


class Batch(NamedTuple):
    clips: Tensor
    seeds: list[int]


class Reading(NamedTuple):
    """`pixels` is uint8 and channels-last, or `None` if some sample had no file that could be read."""

    pixels: Tensor | None
    seeds: list[int]
    failures: dict[str, str]
    remarks: dict[str, str]

    def on(self, device: torch.device) -> Batch:
        assert self.pixels is not None
        return Batch(self.pixels.to(device).permute(0, 4, 1, 2, 3) / 127.5 - 1, self.seeds)


def read_batches(
    batches: Iterable[list[Ticket]], settings: ClipSettings, workers: int
) -> Generator[Reading, None, None]:
    """Close it when done: the workers heed no signal to end."""
    loader = DataLoader(
        _Reader(settings),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_ignore_signals,
    )
    readings = iter(loader)
    try:
        yield from readings
    finally:
        if workers:
            readings._shutdown_workers()  # type: ignore[attr-defined]


class Tally:
    """Names each unreadable file once, and the first file of each kind of oddity."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._clips = say, 0
        self._remarks: set[str] = set()
        self.unreadable: set[str] = set()

    def note(self, reading: Reading) -> None:
        self._clips += len(reading.seeds)
        for path in sorted(reading.failures.keys() - self.unreadable):
            self._say(f"Skipping {path}: {reading.failures[path]}")
        for remark in sorted(reading.remarks.keys() - self._remarks):
            self._say(f"{reading.remarks[remark]} {remark}. Further such files are not reported.")
        self.unreadable.update(reading.failures)
        self._remarks.update(reading.remarks)

    @property
    def has_too_many_failures(self) -> bool:
        return len(self.unreadable) > _FORGIVEN_FILES + _FORGIVEN_SHARE * self._clips


class _Reader(Dataset[Reading]):
    def __init__(self, settings: ClipSettings) -> None:
        self._settings = settings

    def __getitem__(self, tickets: list[Ticket]) -> Reading:
        clips, failures = [], {}
        remarks: dict[str, str] = {}
        for ticket in tickets:
            for entry in ticket.candidates:
                try:
                    cut = cut_clip(entry, self._settings, ticket.seed)
                except Exception as error:  # Decoders raise all sorts at a damaged file.
                    cause = error.__cause__ or error
                    failures[entry.path] = getattr(cause, "strerror", None) or str(cause)
                    continue
                clips.append(cut.frames)
                oddities = {_STRETCHED: cut.is_stretched, _ENLARGED: cut.is_enlarged}
                remarks |= {remark: entry.path for remark, holds in oddities.items() if holds}
                break
        gc.collect(1)  # PyAV's filter graphs are cycles, and hold frames of the source's size.
        pixels = (
            torch.from_numpy(np.ascontiguousarray(np.stack(clips))) if len(clips) == len(tickets) else None
        )
        return Reading(pixels, [ticket.seed for ticket in tickets], failures, remarks)


def _unchanged(reading: Any) -> Any:
    return reading


def _ignore_signals(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and a worker's death would abort the saving."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
