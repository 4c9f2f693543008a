"""Load a pipeline, run it under each setting, and write the comparison page."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from rich.console import Console

from surestep.cli.messages import print_notice
from surestep.compare import page
from surestep.compare.scores import Clips
from surestep.compare.trials import Media, run_trials
from surestep.generation import loading, sampling
from surestep.generation.request import Request
from surestep.utils.distributed import select_device
from surestep.utils.files import replacing


def run_comparison(requests: list[Request], settings: dict[str, dict[str, Any]], out: Path) -> str:
    """Returns the page's table as text. The requests differ only in their prompts and seeds."""
    first = requests[0]
    cls = loading.pipeline_class(first.model, from_image=first.image is not None)
    steps = sampling.arguments_for(first, cls).get("num_inference_steps")  # It also refuses a bad request.
    sampling.require_writer(cls)
    device = select_device()
    pipe = loading.load(cls, first.model, device, print_notice)
    pipe.set_progress_bar_config(disable=True)

    def generate(request: Request) -> Clips:
        return sampling.run_pipeline(pipe, request, sampling.arguments_for(request, cls), print_notice)

    def encode(clips: Clips) -> Media:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"media{sampling.suffix_of(cls)}")
            sampling.write(pipe, clips, path)
            return Media("video/mp4" if sampling.makes_video(cls) else "image/png", path.read_bytes())

    progress = Console(stderr=True, log_path=False)
    with progress.status("starting") as status:
        announce = status.update if progress.is_terminal else progress.log
        runs = [partial(generate, request) for request in requests]
        trials = run_trials(pipe, device, runs, encode, settings, announce)
    headings = [
        f"{each.prompt} (seed {each.seed})" if each.prompt else f"Seed {each.seed}" for each in requests
    ]
    html = page.as_html(_title_of(first.model), _describe_run(first, steps, cls, device), headings, trials)
    with replacing(out, is_shared=True) as partial_page:
        partial_page.write_text(html, encoding="utf-8", errors="replace")
    return page.as_text(page.summary(trials))


def _title_of(model: str) -> str:
    """People share the page, so it must not show the model's full path."""
    return Path(model).resolve().name if Path(model).exists() else model


def _describe_run(request: Request, steps: int | None, cls: Any, device: torch.device) -> str:
    hardware = (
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
    return (
        f"{cls.__name__}{options}. {hardware}, torch {torch.__version__}, diffusers {diffusers.__version__}."
    )
