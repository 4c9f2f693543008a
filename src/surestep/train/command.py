"""From checked settings to a finished run."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import filelock
import torch

from surestep.errors import SurestepError
from surestep.train import allocator, checkpoints
from surestep.train.config.reading import sources_of
from surestep.train.config.settings import Settings
from surestep.train.loop import Training
from surestep.train.preparation import prepare
from surestep.train.ranks import process_group
from surestep.train.runs import Experiment, choose_run

LOCK_SECONDS = 15


def train(flags: Namespace, settings: Settings, log: Callable[[str], None]) -> int:
    """Returns the exit status."""
    with process_group(settings.trainer, log) as ranks, ExitStack() as stack:
        if flags.folder and "precision" not in flags.trainer and not _has_fast_bf16(ranks.device):
            settings.trainer.precision = "32"
        will_train = bool(flags.train or flags.folder)
        plan = prepare(settings, ranks, will_train, log)
        if not will_train:
            log("The config is valid. Add -t to train.")
            return 0

        def open_run() -> tuple[Path, Path | None]:
            named = flags.resume if isinstance(flags.resume, str) and Path(flags.resume).is_file() else None
            start = named or settings.trainer.resume_from_checkpoint
            if start:
                checkpoints.read_checkpoint(Path(start), verify=True)  # Before a folder is made for it.
            experiment = Experiment(Path(flags.logdir), sources_of(flags), flags.name, flags.postfix)
            run = choose_run(experiment, flags.resume, log)
            _lock(run, stack)
            log(f"The run's folder is {run}.")
            checkpoint = checkpoints.newest_readable(run, log) or (Path(start) if start else None)
            if flags.resume and checkpoint is None:
                log("It has no checkpoint, so training starts from step 0.")
            return run, checkpoint

        run, checkpoint = ranks.run_on_rank_zero(open_run)
        if settings.trainer.benchmark is not None:
            torch.backends.cudnn.benchmark = settings.trainer.benchmark
        if ranks.device.type == "cuda" and settings.vram is not None:
            allocator.limit_vram(ranks.device, settings.vram)
        elif plan.will_offload:
            allocator.avoid_fragmentation(ranks.device)
        try:
            training = Training(plan, run, ranks, log)
            if checkpoint is not None:
                training.resume(checkpoint)
            return training.run()
        except torch.OutOfMemoryError as error:
            other_way = "" if settings.vram is None else ", or raise --vram"
            raise SurestepError(
                f"the GPU ran out of memory; lower batch_size, video_len, video_size or size{other_way}"
            ) from error


def _has_fast_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _lock(run: Path, stack: ExitStack) -> None:
    """Two processes that wrote one run would prune each other's checkpoints."""
    try:
        # The workers of a killed run hold its lock until they notice, within five seconds.
        stack.enter_context(filelock.FileLock(run / ".lock", timeout=LOCK_SECONDS))
    except filelock.Timeout as error:
        raise SurestepError(
            f"another process is still training in {run}; stop it, or omit --resume"
        ) from error
    except NotImplementedError:  # Some network file systems have no locks.
        pass
    except OSError as error:
        raise SurestepError(f"cannot write in {run}: {error.strerror}") from error
