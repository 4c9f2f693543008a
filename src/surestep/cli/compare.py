"""`surestep compare`: its options."""

from pathlib import Path
from typing import Annotated, Any

import typer

from surestep.cli import options
from surestep.cli.messages import say
from surestep.errors import SurestepError
from surestep.generation.paths import require_writable
from surestep.generation.setup import Setup, require_choice
from surestep.runtime.support import require_support

_DEFAULT_INTERVALS = [2, 3, 5]


@options.expand(setup=options.exact_setup, settings=options.request_settings)
def compare(
    *,
    prompt: options.Prompts = None,
    seed: options.Seeds = None,
    settings: dict[str, Any],
    setup: Setup,
    step_cache: Annotated[
        list[int] | None, typer.Option(help="A setting to try. Repeat it for more. Default: 2, 3 and 5.")
    ] = None,
    quantize: Annotated[
        list[str] | None, typer.Option(help="Also try fp8, int8 or auto. Repeat it for more.")
    ] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Also try FP8.")] = False,
    attention: Annotated[str | None, typer.Option(metavar="8bit", help="Also try 8-bit attention.")] = None,
    profile: Annotated[Path | None, typer.Option(help="Also try a file from `surestep tune`.")] = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("surestep-compare.html"),
) -> None:
    """Show what each setting saves and how it changes the images, on one HTML page."""
    requests = options.requests_for(setup.model, prompt, seed, settings)
    intervals = step_cache or _DEFAULT_INTERVALS
    if min(intervals) < 1:
        raise SurestepError(f"--step-cache must be at least 1, not {min(intervals)}")
    for name in quantize or ():
        require_choice("quantize", name)
    require_choice("attention", attention)
    if out.suffix.lower() not in (".html", ".htm"):
        raise SurestepError(f"cannot write {out}: name an .html file")
    require_writable(out)
    require_support("compare")

    from surestep.cli.comparing import Comparison
    from surestep.runtime.profile import as_profile

    trials: dict[str, Any] = {f"step_cache={interval}": {"step_cache": interval} for interval in intervals}
    trials |= {f'quantize="{name}"': {"quantize": name} for name in quantize or ()}
    if fp8 and "fp8" not in (quantize or ()):
        trials["fp8=True"] = {"fp8": True}
    if attention == "8bit":
        trials['attention="8bit"'] = {"attention": attention}
    if profile is not None:
        trials["profile"] = {"profile": as_profile(profile)}
    print(Comparison(setup, requests).write_page(trials, out))
    say(f"Wrote {out}")
