"""Run a job list, alone or as one of torchrun's processes."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import torch

from surestep.errors import SurestepError, one_line
from surestep.generation import loading, process_group, sampling
from surestep.generation.job_lists import Job
from surestep.generation.messages import Notify
from surestep.generation.paths import require_writable
from surestep.generation.request import Request
from surestep.runtime.support import why_unsupported
from surestep.utils.files import replacing

_MAX_SLUG_LENGTH = 40


class Status(Enum):
    WRITTEN = auto()
    SKIPPED = auto()  # Its file exists.
    FAILED = auto()


class JobResult(NamedTuple):
    line: int
    status: Status
    path: Path | None = None
    error: SurestepError | None = None


def run_jobs(
    model: str, jobs: list[Job], folder: Path, notify: Notify, on_result: Callable[[JobResult], None]
) -> dict[Status, int] | None:
    """`on_result` gets this process's results. Rank 0 returns the totals of all processes."""
    worker = _Worker(model, folder, notify)
    # Image-to-image may need another pipeline, which is then loaded only once.
    jobs = sorted(jobs, key=lambda job: isinstance(job.request, Request) and job.request.image is not None)
    counts: Counter[Status] = Counter()
    with process_group.joined() as group:
        for index in group.claim(len(jobs)):
            result = worker.run(jobs[index], group)
            counts[result.status] += 1
            on_result(result)
        totals = group.sum([counts[status] for status in Status])
    return dict(zip(Status, totals, strict=True)) if group.rank == 0 else None


class _Worker:
    def __init__(self, model: str, folder: Path, notify: Notify) -> None:
        self._classes = {
            from_image: loading.pipeline_class(model, from_image) for from_image in (False, True)
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SurestepError(f"cannot make the folder {folder}: {error.strerror}") from error
        require_writable(folder / "surestep.png")
        self._folder, self._notify = folder, notify
        self._pipe: Any = None

    def run(self, job: Job, group: process_group.ProcessGroup) -> JobResult:
        request = job.request
        if isinstance(request, SurestepError):
            return _failure(job, request)
        cls = self._classes[request.image is not None]
        try:
            arguments = sampling.arguments_for(request, cls)
            path = self._folder / (job.name or _name_for(request) + sampling.suffix_of(cls))
            if path.is_file():
                return JobResult(job.line, Status.SKIPPED, path)
            sampling.require_output(path, cls)
        except (SurestepError, OSError, ValueError) as error:
            return _failure(job, error)
        pipe = self._load(cls, request, group)  # If that fails, so would every job.
        try:
            clips = sampling.run_pipeline(pipe, request, arguments, self._notify)
            with replacing(path, is_shared=True) as partial:
                sampling.write(pipe, clips, partial)
        except Exception as error:
            if group.device.type == "cuda":
                torch.cuda.synchronize()  # Raises if the GPU is lost, and no later job could run.
            return _failure(job, error)
        finally:
            # The runtime remembers a retry in fp32, but no job may depend on those that ran before it.
            if not why_unsupported():
                from surestep.runtime.attachment import forget_overflows

                forget_overflows(pipe)
        return JobResult(job.line, Status.WRITTEN, path)

    def _load(self, cls: Any, request: Request, group: process_group.ProcessGroup) -> Any:
        if type(self._pipe) is not cls:
            self._pipe = None  # Frees its VRAM for the next one.
            self._pipe = sampling.load_accelerated(cls, request, group.device, self._notify)
            self._pipe.set_progress_bar_config(disable=group.world_size > 1)
        return self._pipe


def _failure(job: Job, error: Exception) -> JobResult:
    reason = error if isinstance(error, SurestepError) else SurestepError(one_line(error))
    return JobResult(job.line, Status.FAILED, error=reason)


def _name_for(request: Request) -> str:
    """Hashes all that decides the result: an edited line runs again, and a moved one does not."""
    settings = {name: value for name, value in asdict(request).items() if value is not None}
    if Path(request.model).exists():
        settings["model"] = str(Path(request.model).resolve())
    if request.image is not None:
        settings["image"] = hashlib.sha256(request.image.read_bytes()).hexdigest()
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
    subject = request.prompt or (request.image.stem if request.image else "")
    slug = "-".join(re.findall(r"\w+", subject.lower()))[:_MAX_SLUG_LENGTH].rstrip("-")
    return f"{slug}-{digest}" if slug else digest
