"""`surestep generate`: its options."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from surestep.cli import options
from surestep.cli.messages import print_notice, say
from surestep.errors import SurestepError
from surestep.generation.job_lists import read_jobs
from surestep.generation.paths import IMAGE_FORMATS, VIDEO_SUFFIX, Output, require_output, require_writable
from surestep.generation.request import Request
from surestep.generation.setup import Setup
from surestep.runtime.support import require_support
from surestep.utils.files import open_image


def _output(
    format: Annotated[
        str | None, typer.Option(metavar="png|jpeg|webp", help="For files that --out does not name.")
    ] = None,
    quality: Annotated[int | None, typer.Option(help="Of JPEG and WebP, up to 100. Default: 95.")] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Write numbered files in place of a grid.")
    ] = False,
) -> Output:
    return Output(format and format.lower(), quality, separate)


@options.expand(
    setup=options.exact_setup, lossy=options.lossy_settings, settings=options.request_settings, output=_output
)
def generate(
    *,
    prompt: options.Prompt = None,
    seed: options.Seed = 0,
    settings: dict[str, Any],
    setup: Setup,
    lossy: dict[str, Any],
    out: Annotated[
        Path | None,
        typer.Option(help="Default: surestep.png or surestep.mp4. With --prompts a folder: surestep-out."),
    ] = None,
    output: Output,
    prompts: Annotated[
        Path | None, typer.Option(help="A list of jobs: .txt, .csv, .tsv, .json or .jsonl.")
    ] = None,
    parallel: Annotated[
        bool, typer.Option("--parallel", help="Shard one job across torchrun's processes.")
    ] = False,
) -> None:
    """Make images or a video with an accelerated pipeline."""
    setup = replace(setup, **lossy)
    request = Request(setup.model, prompt, seed=seed, step_cache=setup.step_cache, **settings)
    if prompts is None:
        _generate_one(setup, request, out, output, parallel)
        return
    if prompt is not None:
        raise SurestepError("give --prompt or --prompts, not both")
    if parallel:
        raise SurestepError("--prompts gives each process its own jobs: leave --parallel out")
    for image in filter(None, (*request.images, request.mask, request.control_image)):
        open_image(image)  # Or every job would report it.
    jobs = read_jobs(prompts, request, print_notice)

    from surestep.cli.job_progress import run_job_list

    run_job_list(setup, jobs, out or Path("surestep-out"), output)


def _generate_one(setup: Setup, request: Request, out: Path | None, output: Output, parallel: bool) -> None:
    if out is not None:
        if out.suffix.lower() not in (*IMAGE_FORMATS, VIDEO_SUFFIX):
            raise SurestepError(f"cannot write {out}: name a .png, .jpg, .webp or .mp4 file")
        if output.format and IMAGE_FORMATS.get(f".{output.format}") != IMAGE_FORMATS.get(out.suffix.lower()):
            raise SurestepError(f"--format {output.format} contradicts --out {out}; give only one")
    if parallel:
        require_support("--parallel")
    else:
        require_writable(output.paths(out or Path("surestep.png"), 1)[0])

    from surestep.generation import writing
    from surestep.generation.runner import Runner
    from surestep.utils.distributed import read_launch

    runner = Runner(setup, print_notice, shows_progress=True)
    runner.check(request)
    out = out or Path(f"surestep{output.suffix_for(runner.makes_video)}")
    if not parallel or read_launch().rank == 0:
        require_output(output.paths(out, 1)[0], runner.makes_video)
    if parallel:
        from surestep.generation.sharded import run_sharded

        result = run_sharded(runner, request, print_notice)
    else:
        result = runner.run(request)
    for path in writing.write_result(result, out, output) if result else ():
        say(f"Wrote {path}")
