"""Load a pipeline, tune it or run it under each setting, and write the comparison page."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from rich.console import Console

import surestep
from surestep.cli.messages import print_notice
from surestep.compare import page
from surestep.compare.scores import Clips
from surestep.compare.trials import Media, run_trials
from surestep.generation import loading, sampling
from surestep.generation.request import Request
from surestep.runtime.profile import Profile
from surestep.utils.distributed import select_device
from surestep.utils.files import replacing


class Comparison:
    def __init__(self, requests: list[Request]) -> None:
        """The requests differ only in their prompts and seeds."""
        self._requests, first = requests, requests[0]
        self._cls = cls = loading.pipeline_class(first.model, from_image=first.image is not None)
        self._steps = sampling.arguments_for(first, cls).get(
            "num_inference_steps"
        )  # It refuses a bad request.
        sampling.require_writer(cls)
        self._device = select_device()
        self._pipe = loading.load(cls, first.model, self._device, print_notice)
        self._pipe.set_progress_bar_config(disable=True)

    def tune(self, min_psnr: float) -> Profile:
        return surestep.tune(
            self._pipe, lambda _: list(map(self._generate, self._requests)), min_psnr=min_psnr
        )

    def write_page(self, lossy_settings: dict[str, dict[str, Any]], out: Path) -> str:
        """Returns the page's table as text."""
        first, progress = self._requests[0], Console(stderr=True, log_path=False)
        default = getattr(loading.parameters_of(self._cls).get("num_inference_steps"), "default", None)
        steps = self._steps or (default if isinstance(default, int) else None)
        with progress.status("starting") as status:
            announce = status.update if progress.is_terminal else progress.log
            runs = [partial(self._generate, request) for request in self._requests]
            trials = run_trials(self._pipe, self._device, runs, self._encode, lossy_settings, steps, announce)
        headings = [
            f"{each.prompt} (seed {each.seed})" if each.prompt else f"Seed {each.seed}"
            for each in self._requests
        ]
        description = _describe_run(first, steps, self._cls, self._device)
        html = page.as_html(_title_of(first.model), description, headings, trials)
        with replacing(out, is_shared=True) as partial_page:
            partial_page.write_text(html, encoding="utf-8", errors="replace")
        return page.as_text(page.summary(trials))

    def _generate(self, request: Request, steps: int | None = None) -> Clips:
        request = replace(request, steps=steps or request.steps)
        return sampling.run_pipeline(
            self._pipe, request, sampling.arguments_for(request, self._cls), print_notice
        )

    def _encode(self, clips: Clips) -> Media:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"media{sampling.suffix_of(self._cls)}")
            sampling.write(self._pipe, clips, path)
            return Media("video/mp4" if sampling.makes_video(self._cls) else "image/png", path.read_bytes())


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
