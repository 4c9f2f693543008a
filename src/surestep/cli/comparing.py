"""Load a pipeline, put it through the trials, and write their page."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from rich.console import Console

from surestep.compare import page
from surestep.compare.scores import Clips
from surestep.compare.trials import Media, run_trials
from surestep.generation import loading, sampling
from surestep.generation.request import Request
from surestep.utils.files import replacing


def run_comparison(requests: list[Request], settings: dict[str, dict[str, Any]], out: Path) -> str:
    """Returns the page's table as text. The requests differ only in their prompts and seeds."""
    first = requests[0]
    kind = loading.pipeline_class(first.model, from_image=first.image is not None)
    steps = sampling.arguments_for(first, kind).get("num_inference_steps")  # It also refuses a bad request.
    sampling.require_writer(kind)
    device = loading.own_device()
    pipe = loading.load(kind, first.model, device)
    pipe.set_progress_bar_config(disable=True)

    def draw(request: Request) -> Clips:
        return sampling.draw(pipe, request, sampling.arguments_for(request, kind))

    def encode(clips: Clips) -> Media:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"media{sampling.suffix_of(kind)}")
            sampling.write(pipe, clips, path)
            return Media("video/mp4" if sampling.makes_video(kind) else "image/png", path.read_bytes())

    progress = Console(stderr=True, log_path=False)
    with progress.status("starting") as status:
        announce = status.update if progress.is_terminal else progress.log
        draws = [partial(draw, request) for request in requests]
        trials = run_trials(pipe, device, draws, encode, settings, announce)
    headings = [
        f"{each.prompt} (seed {each.seed})" if each.prompt else f"Seed {each.seed}" for each in requests
    ]
    html = page.as_html(_title_of(first.model), _facts(first, steps, kind, device), headings, trials)
    with replacing(out, is_shared=True) as partial_page:
        partial_page.write_text(html, encoding="utf-8", errors="replace")
    return page.as_text(page.summary(trials))


def _title_of(model: str) -> str:
    """A page gets passed on, so it names no folder but the model's own."""
    return Path(model).resolve().name if Path(model).exists() else model


def _facts(request: Request, steps: int | None, kind: Any, device: torch.device) -> str:
    where = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} threads"
    )
    asked = {
        "steps": steps,
        "size": request.size and "{}×{}".format(*request.size),
        "frames": request.frames,
        "image": request.image and request.image.name,
    }
    options = "".join(f", {name} {value}" for name, value in asked.items() if value)
    return f"{kind.__name__}{options}. {where}, torch {torch.__version__}, diffusers {diffusers.__version__}."
