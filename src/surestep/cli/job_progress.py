"""Run the job list of `surestep generate --prompts`, and print what happens to each job."""

from pathlib import Path

from surestep.cli.messages import warn
from surestep.errors import SurestepError
from surestep.generation.job_lists import Job
from surestep.generation.jobs import JobResult, Status, run_jobs

_LABELS = {Status.WRITTEN: "written", Status.SKIPPED: "already there", Status.FAILED: "failed"}


def run_job_list(model: str, jobs: list[Job], folder: Path) -> None:
    """Messages name fields as they are, since those names are the job keys."""
    totals = run_jobs(model, jobs, folder, warn, _print_result)
    if totals is None:
        return
    summary = ", ".join(f"{count} {_LABELS[status]}" for status, count in totals.items() if count)
    if totals[Status.FAILED]:
        raise SurestepError(f"{folder}: {summary}")
    print(f"{folder}: {summary}")


def _print_result(result: JobResult) -> None:
    if result.status is Status.WRITTEN:
        print(f"Line {result.line}: wrote {result.path}", flush=True)
    elif result.status is Status.FAILED:
        warn(f"line {result.line}: {result.error}")
