"""`surestep generate`: its options."""

from pathlib import Path
from typing import Annotated

import typer

from surestep.cli import options
from surestep.cli.messages import print_notice
from surestep.errors import SurestepError
from surestep.generation.job_lists import read_jobs
from surestep.generation.paths import require_writable
from surestep.generation.request import Request, parse_size
from surestep.runtime.support import require_support
from surestep.utils.files import open_image


def generate(
    model: options.Model = options.DEFAULT_MODEL,
    prompt: Annotated[str | None, typer.Option(help="What to generate.")] = None,
    image: options.Image = None,
    steps: options.Steps = None,
    size: options.Size = None,
    frames: options.Frames = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same image.")] = 0,
    count: options.Count = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Default: surestep.png or surestep.mp4. With --prompts a folder: surestep-out."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A job on each line: a prompt, or in a .jsonl file an object.")
    ] = None,
    step_cache: Annotated[
        int | None, typer.Option(help="Run a full denoiser step only every Nth step. It changes the image.")
    ] = None,
    parallel: Annotated[
        bool, typer.Option("--parallel", help="Shard one job across torchrun's processes.")
    ] = False,
) -> None:
    """Make images or a video with an accelerated pipeline."""
    request = Request(model, prompt, image, steps, parse_size(size), frames, seed, count, step_cache)
    if prompts is not None:
        if prompt is not None:
            raise SurestepError("give --prompt or --prompts, not both")
        if parallel:
            raise SurestepError("--prompts gives each process its own jobs: leave --parallel out")
        if image is not None:  # Or every job would report it.
            open_image(image)
        jobs = read_jobs(prompts, request)

        from surestep.cli.job_progress import run_job_list

        run_job_list(model, jobs, out or Path("surestep-out"))
        return
    if out is not None and out.suffix.lower() not in (".png", ".mp4"):
        raise SurestepError(f"cannot write {out}: name a .png or an .mp4 file")
    if parallel:
        require_support("--parallel")

        from surestep.generation.sharded import sample_sharded

        if written := sample_sharded(request, out, print_notice):
            print(f"Wrote {written}")
        return
    require_writable(out or Path("surestep.png"))

    from surestep.generation.sampling import sample

    print(f"Wrote {sample(request, out, print_notice)}")
