"""Work through a list of jobs, alone or as one of torchrun's processes."""

import hashlib
import json
import re
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from surestep.errors import SurestepError, one_line
from surestep.generation import loading, process_group, sampling
from surestep.generation.job_lists import Job
from surestep.generation.paths import require_writable
from surestep.generation.request import Request
from surestep.utils.files import replacing
from surestep.utils.support import why_unsupported

_WRITTEN, _SKIPPED, _FAILED = _OUTCOMES = ("written", "already there", "failed")
_LONGEST_SLUG = 40


def run_jobs(model: str, jobs: list[Job], folder: Path) -> None:
    worker = _Worker(model, folder)
    # Starting from an image may take another pipeline, which is then loaded only once.
    jobs = sorted(jobs, key=lambda job: isinstance(job.request, Request) and job.request.image is not None)
    with process_group.joined() as own:
        outcomes = Counter(worker.run(jobs[index], own) for index in own.claim(len(jobs)))
        totals = dict(zip(_OUTCOMES, own.add_up([outcomes[name] for name in _OUTCOMES]), strict=True))
    if own.rank == 0:
        summary = ", ".join(f"{count} {name}" for name, count in totals.items() if count)
        if totals[_FAILED]:
            raise SurestepError(f"{folder}: {summary}")
        print(f"{folder}: {summary}")


class _Worker:
    def __init__(self, model: str, folder: Path) -> None:
        self._kinds = {from_image: loading.pipeline_class(model, from_image) for from_image in (False, True)}
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SurestepError(f"cannot make the folder {folder}: {error.strerror}") from error
        require_writable(folder / "surestep.png")
        self._folder = folder
        self._pipe: Any = None

    def run(self, job: Job, own: process_group.ProcessGroup) -> str:
        request = job.request
        if isinstance(request, SurestepError):
            return _fail(job, request)
        kind = self._kinds[request.image is not None]
        try:
            arguments = sampling.arguments_for(request, kind)
            path = self._folder / (job.name or _name_for(request) + sampling.suffix_of(kind))
            if path.is_file():
                return _SKIPPED
            sampling.require_output(path, kind)
        except (SurestepError, OSError, ValueError) as error:
            return _fail(job, error)
        pipe = self._load(kind, request, own)  # If that fails, so would every job.
        try:
            results = sampling.draw(pipe, request, arguments)
            with replacing(path, is_shared=True) as partial:
                sampling.write(pipe, results, partial)
        except Exception as error:
            if own.device.type == "cuda":
                torch.cuda.synchronize()  # Raises if the GPU is lost, and no later job could run.
            return _fail(job, error)
        finally:
            # A rescue in fp32 is remembered, but no job may depend on those that this process ran before.
            if not why_unsupported():
                from surestep.runtime.attachment import forget_overflows

                forget_overflows(pipe)
        print(f"Line {job.line}: wrote {path}", flush=True)
        return _WRITTEN

    def _load(self, kind: Any, request: Request, own: process_group.ProcessGroup) -> Any:
        if type(self._pipe) is not kind:
            self._pipe = None  # Its memory is needed for the next one.
            self._pipe = sampling.load_accelerated(kind, request, own.device)
            self._pipe.set_progress_bar_config(disable=own.count > 1)
        return self._pipe


def _fail(job: Job, error: Exception) -> str:
    reason = error if isinstance(error, SurestepError) else one_line(error)
    print(f"surestep: line {job.line}: {reason}", file=sys.stderr, flush=True)
    return _FAILED


def _name_for(request: Request) -> str:
    """From all that decides the result: an edited line is drawn again, and a moved one is not."""
    settings = {name: value for name, value in asdict(request).items() if value is not None}
    if Path(request.model).exists():
        settings["model"] = str(Path(request.model).resolve())
    if request.image is not None:
        settings["image"] = hashlib.sha256(request.image.read_bytes()).hexdigest()
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
    subject = request.prompt or (request.image.stem if request.image else "")
    slug = "-".join(re.findall(r"\w+", subject.lower()))[:_LONGEST_SLUG].rstrip("-")
    return f"{slug}-{digest}" if slug else digest
