"""`surestep generate`: its options."""

from pathlib import Path
from typing import Annotated

import typer

from surestep.cli.job_lists import read_jobs
from surestep.cli.paths import require_writable
from surestep.cli.request import Request, parse_size
from surestep.errors import SurestepError
from surestep.files import open_picture

DEFAULT_MODEL = "google/ddpm-cifar10-32"


def generate(
    model: Annotated[
        str, typer.Argument(help="A diffusers pipeline: a folder, or a name on the Hub.")
    ] = DEFAULT_MODEL,
    prompt: Annotated[str | None, typer.Option(help="What to draw.")] = None,
    image: Annotated[Path | None, typer.Option(help="A picture to animate or to start from.")] = None,
    steps: Annotated[int | None, typer.Option(help="Denoising steps.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Such as 1024x576.")] = None,
    frames: Annotated[int | None, typer.Option(help="Frames of a video.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same picture.")] = 0,
    count: Annotated[int | None, typer.Option(help="Pictures or videos, laid out in a grid.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Default: surestep.png or surestep.mp4. With --prompts a folder: surestep-out."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A job on each line: a prompt, or in a .jsonl file an object.")
    ] = None,
) -> None:
    """Make pictures or a video with an accelerated pipeline."""
    request = Request(model, prompt, image, steps, parse_size(size), frames, seed, count)
    if prompts is not None:
        if prompt is not None:
            raise SurestepError("give --prompt or --prompts, not both")
        if image is not None:  # Or every job would report it.
            open_picture(image)
        jobs = read_jobs(prompts, request)

        from surestep.cli.jobs import run_jobs

        run_jobs(model, jobs, out or Path("surestep-out"))
        return
    if out is not None and out.suffix.lower() not in (".png", ".mp4"):
        raise SurestepError(f"cannot write {out}: name a .png or an .mp4 file")
    require_writable(out or Path("surestep.png"))

    from surestep.cli.sampling import sample

    print(f"Wrote {sample(request, out)}")
