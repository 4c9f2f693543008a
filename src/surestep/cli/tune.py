"""`surestep tune`: its options."""

import math
from pathlib import Path
from typing import Annotated

import typer

from surestep.cli import options
from surestep.errors import SurestepError
from surestep.generation.paths import require_writable
from surestep.runtime.support import require_support


def tune(
    min_psnr: Annotated[float, typer.Option(help="How close the images must stay, in dB. Try 32.")],
    model: options.Model = options.DEFAULT_MODEL,
    prompt: options.Prompts = None,
    image: options.Image = None,
    steps: options.Steps = None,
    size: options.Size = None,
    frames: options.Frames = None,
    seed: options.Seeds = None,
    count: options.Count = None,
    out: Annotated[Path, typer.Option(help="The profile to write. The page goes beside it.")] = Path(
        "surestep-profile.json"
    ),
) -> None:
    """Find the fastest settings that keep your images within a bound, and write them as a profile."""
    requests = options.requests_for(model, prompt, image, steps, size, frames, seed, count)
    if not 0 < min_psnr < math.inf:
        raise SurestepError(f"--min-psnr must be a positive number of dB, such as 32, not {min_psnr:g}")
    if out.suffix.lower() != ".json":
        raise SurestepError(f"cannot write {out}: name a .json file")
    for path in (out, page := out.with_suffix(".html")):
        require_writable(path)
    require_support("tune")

    from surestep.cli.comparing import Comparison

    comparison = Comparison(requests)
    profile = comparison.tune(min_psnr)
    profile.save(out)
    print(f"{profile}\nWrote {out}")
    print(comparison.write_page({} if profile.is_exact else {"profile": {"profile": profile}}, page))
    print(f"Wrote {page}")
