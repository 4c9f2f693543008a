"""A run from its first step, or its latest checkpoint, to its export."""

import signal
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from surestep.errors import SurestepError, one_line
from surestep.train import checkpoints
from surestep.train.config.settings import count_batches
from surestep.train.data.loading import FileProblems
from surestep.train.data.schedule import Sample
from surestep.train.data.stream import BadDataError, BatchStream
from surestep.train.logger import RunLogger
from surestep.train.preparation import Plan
from surestep.train.ranks import Ranks
from surestep.train.signals import Signals
from surestep.train.trainer import STEPS_PER_UPDATE, Trainer
from surestep.train.validation import validate
from surestep.train.weights import require_match

Log = Callable[[str], None]
_MAX_SKIPPED_IN_A_ROW = 100


@dataclass(frozen=True)
class Progress:
    """With the seed it is the whole random state: every crop, order and noise follows from the two."""

    batch_size: int  # over all ranks
    updates: int = 0
    batches: int = 0
    seconds: float = 0.0


class Training:
    def __init__(self, plan: Plan, run: Path, ranks: Ranks, log: Log) -> None:
        """`log` prints on rank 0 only. Each rank reports its own unreadable files."""
        self._plan, self._run, self._ranks, self._log = plan, run, ranks, log
        self._settings = settings = plan.settings
        self._trainer = Trainer(
            plan.vae,
            plan.lpips,
            settings.loss,
            settings.trainer,
            ranks,
            plan.learning_rate,
            settings.average.decay,
        )
        self._progress = Progress(plan.schedule.batch_size)
        self._saved: int | None = None
        self._validated: int | None = None
        self._logger: RunLogger | None = None
        self._signals = Signals()
        self._validation_problems = FileProblems(_log_on_any_rank)

    def resume(self, path: Path) -> None:
        saved = checkpoints.read_checkpoint(path)
        require_match(self._trainer.vae, saved["state_dict"], path)
        try:
            self._trainer.load_state_dict(saved)
        except RuntimeError as error:
            raise SurestepError(f"{path} does not match this config: {one_line(error)}") from error
        then, size = Progress(**saved["progress"]), self._progress.batch_size
        self._progress = replace(then, batch_size=size, batches=then.batches * then.batch_size // size)
        self._saved = then.updates if path.parent.parent == self._run else None
        self._log(f"Resuming at step {saved['global_step']:,}, from {path}.")
        for name, value in self._describe().items():
            if saved["settings"].get(name, value) != value:
                self._log(f"{name} was {saved['settings'][name]}, and is now {value}.")

    def run(self) -> int:
        """Returns the exit status: 0, or 128 and the signal that ended the run early."""
        settings, start = self._settings, self._progress
        last, limit = self._plan.last_update(start.updates, start.batches), settings.trainer.max_time
        with ExitStack() as stack:
            stack.enter_context(self._signals.deferred())
            stack.enter_context(torch.autograd.set_detect_anomaly(settings.trainer.detect_anomaly))
            if self._ranks.rank == 0:
                seconds_left = None if limit is None else limit - start.seconds
                self._logger = stack.enter_context(
                    closing(RunLogger(self._run, settings, start.updates, last, seconds_left))
                )
            stream = BatchStream(
                self._plan.schedule,
                start.batches,
                settings.train,
                self._plan.workers,
                self._ranks,
                _log_on_any_rank,
            )
            stack.enter_context(closing(stream))
            if not start.updates:
                sanity = settings.trainer.num_sanity_val_steps
                self._validate(
                    self._plan.validation[: None if sanity < 0 else sanity * start.batch_size], "sanity"
                )
            try:
                was_interrupted = self._train(stream, last)
            except BadDataError:
                if self._progress.updates:
                    self._save()
                raise
            except SurestepError:  # The weights have diverged, or saving is what failed.
                raise
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # Offloaded state needs their VRAM to be saved.
                self._save_after_error()
                raise
            self._save()
            self._export()
            if was_interrupted:
                self._log("Interrupted. Pass --resume to continue from here.")
                return 128 + (self._signals.stop or signal.SIGTERM)
            if self._validated != self._progress.updates:
                self._validate(self._plan.validation, "val")
            return 0

    def _train(self, stream: BatchStream, last: int | None) -> bool:
        """Until a limit or a signal. Returns whether it was a signal."""
        options, every = self._settings.trainer, self._settings.checkpoints.every_n_train_steps
        origin, skipped_in_a_row = time.monotonic() - self._progress.seconds, 0
        while last is None or self._progress.updates < last:
            before = self._progress
            is_late = options.max_time is not None and before.seconds >= options.max_time
            was_interrupted, is_late, wants_checkpoint = self._ranks.any(
                bool(self._signals.stop), is_late, self._signals.wants_checkpoint
            )
            if wants_checkpoint:
                self._signals.wants_checkpoint = False
                self._save()
            if was_interrupted or is_late:
                return was_interrupted
            batches = [stream.take() for _ in range(options.accumulate_grad_batches)]
            now = replace(before, updates=before.updates + 1, batches=stream.position)
            try:
                update = self._trainer.update(batches, before.updates * STEPS_PER_UPDATE)
            except Exception:
                if self._trainer.has_unfinished_update:  # The VAE has learned from these batches.
                    self._progress = now
                raise
            self._progress = replace(now, seconds=time.monotonic() - origin)
            if self._logger is not None:
                skipped = sum(optimizer.skipped for optimizer in self._trainer.optimizers.values())
                scalars = update.scalars | {
                    "skipped_steps": skipped,
                    "learning_rate": self._plan.learning_rate,
                }
                self._logger.log_update(now.updates, scalars, batches[-1].clips, update.reconstruction)
            skipped_in_a_row = 0 if update.was_taken else skipped_in_a_row + 1
            if skipped_in_a_row == _MAX_SKIPPED_IN_A_ROW:
                raise SurestepError(
                    f"the gradient was NaN or infinite for {skipped_in_a_row} updates in a row; "
                    "lower the learning rate, or use --precision=bf16 or 32"
                )
            del batches, update
            if _passes(every, before.updates * STEPS_PER_UPDATE, now.updates * STEPS_PER_UPDATE):
                self._save()
            if _passes(self._batches_between_validations(), before.batches, now.batches):
                self._validate(self._plan.validation, "val")
        return False

    def _batches_between_validations(self) -> int:
        trainer, epoch = self._settings.trainer, self._plan.schedule.batches_per_epoch
        interval = trainer.val_check_interval
        if interval is None or (isinstance(interval, float) and interval == 1):
            return epoch * (trainer.check_val_every_n_epoch or 1)
        return interval if isinstance(interval, int) else count_batches(interval, epoch)

    def _validate(self, batches: list[list[Sample]], part: str) -> None:
        clips = self._settings.validation
        if clips is None or not batches:
            return
        metrics, example = validate(
            self._trainer,
            batches,
            clips,
            self._plan.workers,
            self._ranks,
            self._validation_problems,
            lambda: bool(self._signals.stop),
        )
        self._validated = self._progress.updates
        if self._logger is not None and metrics:
            self._logger.log_validation(self._progress.updates, metrics, example, part)

    @property
    def _needs_saving(self) -> bool:
        return self._settings.trainer.enable_checkpointing and self._saved != self._progress.updates

    def _save(self) -> None:
        if self._needs_saving:
            keep = self._settings.checkpoints.save_top_k
            self._ranks.run_on_rank_zero(lambda: self._write_checkpoint(keep))
            self._saved = self._progress.updates

    def _save_after_error(self) -> None:
        """With no collective, since the other ranks may be gone. No older checkpoint is deleted for it."""
        if self._ranks.rank or not self._progress.updates or not self._needs_saving:
            return
        if any(optimizer.has_unfinished_step for optimizer in self._trainer.optimizers.values()):
            self._log("No checkpoint is saved, because the error left the weights half updated.")
            return
        try:
            self._write_checkpoint(keep=-1)
        except Exception as error:  # The first error is the one to raise.
            self._log(f"No checkpoint could be saved after the error: {one_line(error)}")
            return
        if self._trainer.has_unfinished_update:
            self._log("Its last update has the VAE's step, but may lack the discriminators'.")

    def _write_checkpoint(self, keep: int) -> None:
        contents = self._trainer.state_dict() | {
            "progress": asdict(self._progress),
            "settings": self._describe(),
        }
        step = self._progress.updates * STEPS_PER_UPDATE
        self._log(f"Saved {checkpoints.save_checkpoint(self._run, step, contents, keep)}.")

    def _describe(self) -> dict[str, str]:
        """What a resumed run compares with its checkpoint."""
        described = dict(self._plan.file_lists)
        for name, value in asdict(self._settings).items():
            inner: dict[str, Any] = value if isinstance(value, dict) else {"": value}
            described |= {f"{name}.{key}".rstrip("."): str(item) for key, item in inner.items()}
        return described

    def _export(self) -> None:
        def write() -> None:
            vae, config = self._trainer.vae, self._plan.source_config
            checkpoints.export(self._run / "export", vae, vae.state_dict(), config)
            checkpoints.export(self._run / "export-ema", vae, vae.state_dict() | self._trainer.ema, config)

        if not self._settings.trainer.fast_dev_run:
            self._ranks.run_on_rank_zero(write)
            self._log(f"Wrote {self._run / 'export'}.")


def _log_on_any_rank(message: str) -> None:
    print(message, flush=True)


def _passes(interval: int, before: int, after: int) -> bool:
    return interval > 0 and after // interval > before // interval
