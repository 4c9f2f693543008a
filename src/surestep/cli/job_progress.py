"""Run the job list of `surestep generate --prompts`, and print what happens to each job."""

from pathlib import Path

from surestep.cli.messages import say, warn
from surestep.errors import SurestepError
from surestep.generation.job_lists import Job
from surestep.generation.jobs import Batch
from surestep.generation.manifest import JobResult, Status
from surestep.generation.messages import Message
from surestep.generation.paths import Output
from surestep.generation.runner import Runner, Setup
from surestep.utils.distributed import read_launch


def run_job_list(setup: Setup, jobs: list[Job], folder: Path, output: Output) -> None:
    """Messages name fields as they are, since those names are the job keys."""
    place = ""

    def note_start(job: Job) -> None:
        nonlocal place
        place = job.place

    def print_notice(message: Message) -> None:
        warn(f"{place}: {message}" if message.fields else message)

    runner = Runner(setup, print_notice, shows_progress=read_launch().world_size == 1)
    totals = Batch(runner, jobs, folder, output).run(note_start, _print_result)
    if totals is None:
        return
    summary = ", ".join(f"{totals[status]} {status.value}" for status in Status if totals[status])
    if totals[Status.FAILED]:
        raise SurestepError(f"{folder}: {summary}")
    say(f"{folder}: {summary}")


def _print_result(result: JobResult) -> None:
    if result.status is Status.WRITTEN:
        say(f"{result.place.capitalize()}: wrote {', '.join(map(str, result.paths))}")
    elif result.status is Status.FAILED:
        warn(f"{result.place}: {result.error}")
