"""Run a job list, alone or as one of torchrun's processes. A file is written while the next job runs."""

import errno
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from os.path import exists
from pathlib import Path

from surestep.errors import SurestepError, one_line
from surestep.generation import loading, process_group, writing
from surestep.generation.job_lists import Job
from surestep.generation.manifest import MANIFEST_NAME, JobResult, Manifest, Status
from surestep.generation.naming import Namer
from surestep.generation.paths import Output, require_output, require_writable
from surestep.generation.runner import Result, Runner


class Batch:
    def __init__(self, runner: Runner, jobs: list[Job], folder: Path, output: Output) -> None:
        self._runner, self._jobs, self._folder, self._output = runner, jobs, folder, output
        self._suffix = output.suffix_for(runner.makes_video)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SurestepError(f"cannot make the folder {folder}: {error.strerror}") from error
        require_writable(folder / MANIFEST_NAME)
        self._manifest, self._namer = Manifest(folder), Namer(runner.setup)
        # The first job that gives each name. Some file systems ignore case.
        self._owners = {job.name.casefold(): job for job in reversed(jobs) if job.name}
        # By the index of the job.
        self._results: dict[int, JobResult] = {}

    def run(
        self, on_start: Callable[[Job], None], on_result: Callable[[JobResult], None]
    ) -> Counter[Status] | None:
        """The callbacks get this process's jobs, `on_result` on another thread. Rank 0 returns the totals."""
        with process_group.joined(self._runner.device) as group:
            try:
                self._work(group, on_start, on_result)
            except BaseException:
                if group.world_size == 1 and self._results:
                    with suppress(SurestepError):
                        self._write_manifest()
                raise
            for results in group.gather(self._results):
                self._results |= results
        if group.rank > 0:
            return None
        self._write_manifest()
        return Counter(result.status for result in self._results.values())

    def _work(
        self,
        group: process_group.ProcessGroup,
        on_start: Callable[[Job], None],
        on_result: Callable[[JobResult], None],
    ) -> None:
        def finish(index: int, made: JobResult | tuple[Result, Path]) -> None:
            result = made if isinstance(made, JobResult) else self._write(self._jobs[index], *made)
            self._results[index] = result
            on_result(result)

        with ThreadPoolExecutor(1, "surestep-writer") as writer:
            pending: Future[None] = writer.submit(lambda: None)
            for index in group.claim(len(self._jobs)):
                on_start(self._jobs[index])
                made = self._make(self._jobs[index])
                pending.result()  # So results cannot pile up behind a slow disk.
                pending = writer.submit(finish, index, made)
            pending.result()

    def _make(self, job: Job) -> JobResult | tuple[Result, Path]:
        request = job.request
        if isinstance(request, SurestepError):
            return _failure(job, request)
        try:
            if job.name and (owner := self._owners[job.name.casefold()]) is not job:
                raise SurestepError(f"{owner.place} already writes {job.name}; choose another name")
            self._runner.check(request)
            path = self._folder / (job.name or self._namer.stem_for(request) + self._suffix)
            if exists(first := self._output.paths(path, 1)[0]) and first.is_file():
                found = filter(exists, self._output.paths(path, request.count or 1))
                return JobResult(job.place, Status.SKIPPED, tuple(found))
            require_output(first, self._runner.makes_video)
        except (SurestepError, OSError, ValueError) as error:
            return _failure(job, error)
        self._runner.load()  # If that fails, so would every job.
        try:
            return self._runner.run(request), path
        except SurestepError as error:
            if cause := loading.why_gpu_is_lost(self._runner.device):
                raise SurestepError(f"the GPU is lost; run the command again to go on. {cause}") from error
            return _failure(job, error)

    def _write(self, job: Job, result: Result, path: Path) -> JobResult:
        try:
            paths = writing.write_result(result, path, self._output)
        except SurestepError as error:
            return _failure(job, error)
        return JobResult(job.place, Status.WRITTEN, tuple(paths), result.settings)

    def _write_manifest(self) -> None:
        self._manifest.write([result for _, result in sorted(self._results.items())])


def _failure(job: Job, error: Exception) -> JobResult:
    """Raises if every later job would fail too."""
    if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        raise SurestepError(f"{error}; free some space, and run the command again to go on") from error
    reason = str(error) if isinstance(error, SurestepError) else one_line(error)
    return JobResult(job.place, Status.FAILED, error=reason)
