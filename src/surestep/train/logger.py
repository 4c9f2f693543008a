"""A run's logs: a progress bar, TensorBoard, and images."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from surestep.errors import one_line
from surestep.train.config.settings import Settings
from surestep.train.trainer import STEPS_PER_UPDATE
from surestep.utils.files import replacing

_FRAMES_PER_ROW = 4
_TENSORBOARD = "TensorBoard's log"


class RunLogger:
    """Only rank 0 has one. Without a terminal, it prints lines instead of a progress bar."""

    def __init__(
        self, run: Path, settings: Settings, start: int, total: int | None, seconds_left: float | None
    ) -> None:
        self._run, self._settings, self._start, self._total = run, settings, start, total
        self._began = time.monotonic()
        self._first_ended: float | None = None
        self._deadline = None if seconds_left is None else self._began + seconds_left
        self._failed: set[str] = set()
        # What a killed run logged past its last checkpoint is hidden.
        self._writer: Any = self._attempt(
            _TENSORBOARD,
            lambda: SummaryWriter(
                str(run / "tensorboard"), purge_step=start * STEPS_PER_UPDATE + bool(start)
            ),
        )
        console = Console()
        self._has_bar = console.is_terminal and settings.trainer.enable_progress_bar
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, disable=not self._has_bar)
        self._task = self._bar.add_task("", total=total, completed=start)
        self._bar.start()

    def close(self) -> None:
        if self._has_bar:
            self._bar.stop()
        self._attempt(_TENSORBOARD, lambda: self._writer.close())

    def log_update(self, updates: int, scalars: dict[str, float], real: Tensor, fake: Tensor) -> None:
        trainer, images = self._settings.trainer, self._settings.images
        status = (
            f"loss {scalars['total_loss']:,.1f}  error {scalars['rec_loss']:.4f}{self._memory(real.device)}"
        )
        status += f"  {scalars['skipped_steps']:.0f} skipped" * bool(
            scalars["skipped_steps"]
        ) + self._time_left(updates)
        self._bar.update(self._task, completed=updates, description=status)
        if updates % trainer.log_every_n_steps == 0 or updates in (self._start + 1, self._total):
            self._write("train", updates, scalars)
            if trainer.enable_progress_bar and not self._has_bar:
                print(f"step {updates * STEPS_PER_UPDATE}  {status}", flush=True)
        is_early = images.increase_log_steps and updates.bit_count() == 1 and updates < images.batch_frequency
        if is_early or updates % images.batch_frequency == 0:
            self._log_images("train", updates, real, fake)

    def log_validation(
        self, updates: int, metrics: dict[str, float], example: tuple[Tensor, Tensor] | None, part: str
    ) -> None:
        self._write(part, updates, metrics)
        listed = "  ".join(f"{name.upper()} {value:.4g}" for name, value in metrics.items())
        label = "validation" if part == "val" else "sanity check"
        print(f"step {updates * STEPS_PER_UPDATE}  {label}: {listed}", flush=True)
        if example is not None:
            self._log_images("val", updates, *example)

    def _attempt(self, log_name: str, write: Callable[[], Any]) -> Any:
        """A log is not worth the run, so one that fails is reported once and then left alone."""
        if log_name not in self._failed:
            try:
                return write()
            except Exception as error:
                self._failed.add(log_name)
                print(f"Cannot write {log_name} ({one_line(error)}). Training goes on without.", flush=True)
        return None

    def _write(self, part: str, updates: int, scalars: dict[str, float]) -> None:
        def write() -> None:
            for name, value in scalars.items():
                self._writer.add_scalar(f"{part}/{name}", value, updates * STEPS_PER_UPDATE)

        self._attempt(_TENSORBOARD, write)

    def _log_images(self, part: str, updates: int, real: Tensor, fake: Tensor) -> None:
        """A row for each clip, in which each input frame has its reconstruction to its right."""
        most, step = self._settings.images.max_images, updates * STEPS_PER_UPDATE
        if self._settings.images.disabled or not most:
            return
        frames = torch.linspace(0, real.shape[2] - 1, min(_FRAMES_PER_ROW, real.shape[2])).long().tolist()
        pairs = torch.cat([clips[:most, :, frames].float().cpu() for clips in (real, fake)], -1)
        grid = pairs.permute(0, 3, 2, 4, 1).flatten(0, 1).flatten(1, 2)
        pixels = ((grid.nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).numpy()
        path, tag = self._run / "images" / part / f"step={step:08}.png", f"{part}/input and reconstruction"
        self._attempt("the sample images", lambda: _save_png(path, pixels))
        self._attempt(_TENSORBOARD, lambda: self._writer.add_image(tag, pixels, step, dataformats="HWC"))

    def _memory(self, device: torch.device) -> str:
        if device.type == "cuda":
            return f"  {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB"
        return f"  {psutil.Process().memory_info().rss / 2**30:.1f} GiB"

    def _time_left(self, updates: int) -> str:
        now, estimates = time.monotonic(), []
        # The first update starts the workers and tunes cuDNN, which can take as long as thirty others.
        if self._first_ended is None:
            self._first_ended, seconds_per_update = now, now - self._began
        else:
            seconds_per_update = (now - self._first_ended) / (updates - self._start - 1)
        if self._total is not None:
            estimates.append(seconds_per_update * (self._total - updates))
        if self._deadline is not None:
            estimates.append(self._deadline - now)
        if not estimates or min(estimates) >= timedelta.max.total_seconds():
            return ""
        return f"  {timedelta(seconds=max(0, round(min(estimates))))} left"


def _save_png(path: Path, pixels: Any) -> None:
    with replacing(path) as partial:
        Image.fromarray(pixels).save(partial, "PNG")
