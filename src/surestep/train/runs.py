"""The folders of runs: making one, and finding the one to resume."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError
from surestep.train.checkpoints import list_checkpoints
from surestep.train.config.nesting import parse_json
from surestep.utils.files import replacing

RUN_FORMAT = 1
_RUN_FILE = "run.json"


class Experiment(NamedTuple):
    """What a launch line says about where its runs are kept, and which of them are its own."""

    logdir: Path
    sources: list[Path]
    name: str
    postfix: str

    @property
    def identity(self) -> dict[str, Any]:
        # Relative, so that a project may move or be mounted elsewhere.
        sources = [Path(os.path.relpath(source.resolve(), self.logdir.resolve())) for source in self.sources]
        return {"sources": [source.as_posix() for source in sources], "postfix": self.postfix}


def choose_run(experiment: Experiment, resume: bool | str, log: Callable[[str], None]) -> Path:
    """`resume` may name a run's folder. A checkpoint's path starts a new run, so that its own stays whole."""
    if isinstance(resume, str) and resume:
        if Path(resume, _RUN_FILE).is_file():
            with suppress(OSError, ValueError, KeyError, TypeError):  # Nothing else in it is needed.
                _read_run_file(Path(resume, _RUN_FILE))
            return Path(resume)
        if not Path(resume).is_file():
            raise SurestepError(f"--resume {resume} is neither true, false, a run's folder nor a checkpoint")
    elif resume:
        if (latest := _latest_run(experiment, log)) is not None:
            return latest
        log(f"{experiment.logdir} has no run of this config to resume, so a new one starts.")
    return _new_run(experiment)


def _latest_run(experiment: Experiment, log: Callable[[str], None]) -> Path | None:
    """The latest that has a checkpoint, or else the latest."""
    runs = []
    for run_file in experiment.logdir.glob(f"*/{_RUN_FILE}"):
        try:
            record = _read_run_file(run_file)
            if all(record[key] == value for key, value in experiment.identity.items()):
                runs.append((record["started"], run_file.parent))
        except (OSError, ValueError, KeyError, TypeError) as error:
            # It may be ours, and passing over it would quietly start again from nothing.
            raise SurestepError(f"cannot read {run_file}; repair it, or move that run elsewhere") from error
    newest_first = [run for _, run in sorted(runs, reverse=True)]
    for at, run in enumerate(newest_first):
        if list_checkpoints(run):
            for newer in newest_first[:at]:
                log(f"{newer} has no checkpoint, so an earlier run is resumed.")
            return run
    return next(iter(newest_first), None)


def _read_run_file(run_file: Path) -> dict[str, Any]:
    record = parse_json(run_file.read_bytes())
    if record["format"] > RUN_FORMAT:
        raise SurestepError(f"{run_file} has format {record['format']}, which needs a newer surestep")
    return record


def _new_run(experiment: Experiment) -> Path:
    name = f"{time.strftime('%Y-%m-%dT%H-%M-%S')}_{experiment.name or experiment.sources[0].resolve().stem}"
    for attempt in count(1):
        folder = experiment.logdir / (name + experiment.postfix + (f"-{attempt}" if attempt > 1 else ""))
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise SurestepError(f"cannot make {folder}: {error.strerror}") from error
    with replacing(folder / _RUN_FILE) as partial:
        partial.write_text(json.dumps({"format": RUN_FORMAT, "started": time.time(), **experiment.identity}))
    return folder
