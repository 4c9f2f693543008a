"""`surestep tune`: its options."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from surestep.cli import options
from surestep.cli.messages import say
from surestep.errors import SurestepError
from surestep.generation.paths import require_writable
from surestep.generation.setup import Setup
from surestep.runtime.support import require_support


@options.expand(setup=options.exact_setup, settings=options.request_settings)
def tune(
    *,
    min_psnr: Annotated[float, typer.Option(help="How close the images must stay, in dB. Try 32.")],
    prompt: options.Prompts = None,
    seed: options.Seeds = None,
    settings: dict[str, Any],
    setup: Setup,
    out: Annotated[Path, typer.Option(help="The profile to write. The page goes beside it.")] = Path(
        "surestep-profile.json"
    ),
) -> None:
    """Find the fastest settings that keep your images within a bound, and write them as a profile."""
    requests = options.requests_for(setup.model, prompt, seed, settings)
    if not 0 < min_psnr < math.inf:
        raise SurestepError(f"--min-psnr must be a positive number of dB, such as 32, not {min_psnr:g}")
    if out.suffix.lower() != ".json":
        raise SurestepError(f"cannot write {out}: name a .json file")
    for path in (out, page := out.with_suffix(".html")):
        require_writable(path)
    require_support("tune")

    from surestep.cli.comparing import Comparison

    comparison = Comparison(setup, requests)
    profile = comparison.tune(min_psnr)
    profile.save(out)
    print(profile)
    say(f"Wrote {out}")
    print(comparison.write_page({} if profile.is_exact else {"profile": {"profile": profile}}, page))
    say(f"Wrote {page}")
