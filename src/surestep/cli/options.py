"""The options that `generate`, `compare` and `tune` share."""

from pathlib import Path
from typing import Annotated

import typer

from surestep.generation.request import Request, parse_size

DEFAULT_MODEL = "google/ddpm-cifar10-32"

Model = Annotated[str, typer.Argument(help="A diffusers pipeline: a folder, or a name on the Hub.")]
Image = Annotated[Path | None, typer.Option(help="An image to animate or to start from.")]
Steps = Annotated[int | None, typer.Option(help="Denoising steps.")]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="Such as 1024x576.")]
Frames = Annotated[int | None, typer.Option(help="Frames of a video.")]
Count = Annotated[int | None, typer.Option(help="Images or videos, laid out in a grid.")]
Prompts = Annotated[list[str] | None, typer.Option(help="What to generate. Repeat it for more.")]
Seeds = Annotated[list[int] | None, typer.Option(help="Repeat it for more. Default: 0.")]


def requests_for(
    model: str,
    prompts: list[str] | None,
    image: Path | None,
    steps: int | None,
    size: str | None,
    frames: int | None,
    seeds: list[int] | None,
    count: int | None,
) -> list[Request]:
    """Every prompt with every seed."""
    texts: list[str | None] = list(dict.fromkeys(prompts or [])) or [None]
    return [
        Request(model, text, image, steps, parse_size(size), frames, seed, count)
        for text in texts
        for seed in dict.fromkeys(seeds or [0])
    ]
