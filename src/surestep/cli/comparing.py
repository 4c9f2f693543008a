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
from surestep.compare.trials import Media, restore_quietly, run_trials
from surestep.generation import loading, writing
from surestep.generation.paths import Output
from surestep.generation.request import Request
from surestep.generation.runner import Result, Runner, Setup
from surestep.runtime.profile import Profile
from surestep.utils.files import replacing

# The headings and the table say these.
_SHOWN_ELSEWHERE = ("format", "model", "prompt", "seed")


class Comparison:
    def __init__(self, setup: Setup, requests: list[Request]) -> None:
        """The requests differ only in their prompts and seeds."""
        self._requests, self._runner = requests, Runner(setup, print_notice)
        self._runner.check(requests[0])
        self._device, self._vram = self._runner.device, setup.vram
        self._pipe = self._runner.load_plain(requests[0])
        if self._vram is None:
            loading.place_plain(self._pipe, self._device, print_notice)
        # Of a run with the steps that were asked for, without its clips.
        self._result = Result([])

    def tune(self, min_psnr: float) -> Profile:
        with loading.on_device(self._device):
            if self._vram is not None:
                surestep.accelerate(self._pipe, vram=self._vram)
            profile = surestep.tune(
                self._pipe, lambda _: list(map(self._generate, self._requests)), min_psnr=min_psnr
            )
            restore_quietly(self._pipe)
        return profile

    def write_page(self, lossy_settings: dict[str, dict[str, Any]], out: Path) -> str:
        """Returns the page's table as text."""
        progress = Console(stderr=True, log_path=False)
        with progress.status("starting") as status, loading.on_device(self._device):
            announce = status.update if progress.is_terminal else progress.log
            runs = [partial(self._generate, request) for request in self._requests]
            steps = self._runner.steps_of(self._requests[0])
            trials = run_trials(
                self._pipe, self._device, runs, self._encode, lossy_settings, steps, announce, self._vram
            )
        headings = [
            f"{each.prompt} (seed {each.seed})" if each.prompt else f"Seed {each.seed}"
            for each in self._requests
        ]
        html = page.as_html(self._result.settings["model"], self._describe(), headings, trials)
        with replacing(out, is_shared=True) as partial_page:
            partial_page.write_text(html, encoding="utf-8", errors="replace")
        return page.as_text(page.summary(trials))

    def _generate(self, request: Request, steps: int | None = None) -> Clips:
        result = self._runner.run(replace(request, steps=steps or request.steps))
        if steps is None:
            self._result = replace(result, clips=[], audio=None)
        return result.clips

    def _encode(self, clips: Clips) -> Media:
        makes_video = self._runner.makes_video
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"media{Output().suffix_for(makes_video)}")
            writing.write_result(Result(list(map(list, clips)), self._result.fps), path, Output())
            return Media("video/mp4" if makes_video else "image/png", path.read_bytes())

    def _describe(self) -> str:
        hardware = "MPS" if self._device.type == "mps" else f"CPU, {torch.get_num_threads()} threads"
        if self._device.type == "cuda":
            hardware = torch.cuda.get_device_name(self._device)
        settings = self._result.settings | {"vram": self._vram}
        options = "".join(
            f", {name.replace('_', ' ')} {' and '.join(value) if isinstance(value, list) else value}"
            for name, value in settings.items()
            if value is not None and name not in _SHOWN_ELSEWHERE
        )
        versions = f"torch {torch.__version__}, diffusers {diffusers.__version__}"
        return f"{type(self._pipe).__name__}{options}. {hardware}, {versions}."
