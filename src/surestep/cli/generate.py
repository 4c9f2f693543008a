"""`surestep generate`: its options, and the checks that need no model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from surestep.cli.paths import require_writable
from surestep.errors import SurestepError
from surestep.files import open_picture

DEFAULT_MODEL = "google/ddpm-cifar10-32"


@dataclass(frozen=True)
class Request:
    model: str
    prompt: str | None
    image: Any
    steps: int | None
    size: tuple[int, int] | None  # width, height
    frames: int | None
    seed: int
    count: int | None
    out: Path | None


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
    out: Annotated[Path | None, typer.Option(help="Default: surestep.png or surestep.mp4.")] = None,
) -> None:
    """Make pictures or a video with an accelerated pipeline."""
    for name, number in (("steps", steps), ("frames", frames), ("count", count)):
        if number is not None and number < 1:
            raise SurestepError(f"--{name} must be at least 1, not {number}")
    if not 0 <= seed < 2**63:
        raise SurestepError(f"--seed must be from 0 to 2^63 - 1, not {seed}")
    if out is not None and out.suffix.lower() not in (".png", ".mp4"):
        raise SurestepError(f"cannot write {out}: name a .png or an .mp4 file")
    require_writable(out or Path("surestep.png"))
    picture = None if image is None else open_picture(image)
    request = Request(model, prompt, picture, steps, _parse_size(size), frames, seed, count, out)

    from surestep.cli.sampling import sample

    print(f"Wrote {sample(request)}")


def _parse_size(size: str | None) -> tuple[int, int] | None:
    if size is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]*)[xX×]([1-9][0-9]*)", size)
    if match is None:
        raise SurestepError(f"--size must be WIDTHxHEIGHT, such as 1024x576, not {size!r}")
    return int(match[1]), int(match[2])
