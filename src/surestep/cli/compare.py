"""`surestep compare`: its options."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from surestep.cli import options
from surestep.errors import SurestepError
from surestep.generation.paths import require_writable
from surestep.runtime.options import Quantize
from surestep.runtime.support import require_support

_DEFAULT_INTERVALS = [2, 3, 5]


def compare(
    model: options.Model = options.DEFAULT_MODEL,
    prompt: options.Prompts = None,
    image: options.Image = None,
    steps: options.Steps = None,
    size: options.Size = None,
    frames: options.Frames = None,
    seed: options.Seeds = None,
    count: options.Count = None,
    step_cache: Annotated[
        list[int] | None, typer.Option(help="A setting to try. Repeat it for more. Default: 2, 3 and 5.")
    ] = None,
    quantize: Annotated[
        list[str] | None, typer.Option(help="Also try fp8, int8 or auto. Repeat it for more.")
    ] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Also try FP8.")] = False,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("surestep-compare.html"),
) -> None:
    """Show what each setting saves and how it changes the images, on one HTML page."""
    requests = options.requests_for(model, prompt, image, steps, size, frames, seed, count)
    intervals = step_cache or _DEFAULT_INTERVALS
    if min(intervals) < 1:
        raise SurestepError(f"--step-cache must be at least 1, not {min(intervals)}")
    if unknown := [name for name in quantize or () if name not in get_args(Quantize)]:
        raise SurestepError(f"--quantize must be fp8, int8 or auto, not {unknown[0]!r}")
    if out.suffix.lower() not in (".html", ".htm"):
        raise SurestepError(f"cannot write {out}: name an .html file")
    require_writable(out)
    require_support("compare")

    from surestep.cli.comparing import Comparison

    settings: dict[str, Any] = {f"step_cache={interval}": {"step_cache": interval} for interval in intervals}
    settings |= {f'quantize="{name}"': {"quantize": name} for name in quantize or ()}
    if fp8 and "fp8" not in (quantize or ()):
        settings["fp8=True"] = {"fp8": True}
    print(Comparison(requests).write_page(settings, out))
    print(f"Wrote {out}")
