"""The options that `generate` and `compare` share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_MODEL = "google/ddpm-cifar10-32"

Model = Annotated[str, typer.Argument(help="A diffusers pipeline: a folder, or a name on the Hub.")]
Image = Annotated[Path | None, typer.Option(help="An image to animate or to start from.")]
Steps = Annotated[int | None, typer.Option(help="Denoising steps.")]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="Such as 1024x576.")]
Frames = Annotated[int | None, typer.Option(help="Frames of a video.")]
Count = Annotated[int | None, typer.Option(help="Images or videos, laid out in a grid.")]
