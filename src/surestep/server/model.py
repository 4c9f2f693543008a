"""The model that a server runs: its warm-up, what it takes, and whether its GPU still works."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image

from surestep.errors import SurestepError
from surestep.generation.loading import why_gpu_is_lost
from surestep.generation.messages import Message, Notify, RequestError
from surestep.generation.request import Request
from surestep.generation.runner import Result, Runner, Setup
from surestep.generation.steps import OnStep
from surestep.server.errors import spell

# Enough to reach a second denoiser, a cached step and a CUDA graph.
_WARM_UP_STEPS = 4
_BLANK_SIZE = (512, 512)


class GpuLostError(SurestepError):
    """The CUDA context is dead, and only a new process gets another."""


@dataclass(frozen=True)
class ModelInfo:
    # The optional fields that the model takes, by the API's names.
    inputs: list[str]
    loras: list[str]
    # What a request gets that does not choose.
    size: tuple[int, int]
    frames: int
    fps: float | None
    # A causal VAE makes one frame, and then this many at a time.
    frame_step: int

    def frames_for(self, seconds: float, fps: float) -> int:
        groups = max(1, round(seconds * fps / self.frame_step))
        return groups if self.frame_step == 1 else 1 + groups * self.frame_step


class Output(NamedTuple):
    result: Result
    warnings: list[str]


class Backend(Protocol):
    """Where requests run. `check` is safe on any thread, and `run` on `concurrency` threads at once."""

    concurrency: int
    makes_video: bool

    def start(self, defaults: Request) -> ModelInfo: ...

    def check(self, request: Request) -> None: ...

    def run(self, request: Request, on_step: OnStep) -> Output: ...

    def stop(self) -> None: ...


class LocalModel:
    concurrency = 1

    def __init__(self, setup: Setup, notify: Notify) -> None:
        self._notify = notify
        self._notices: list[Message] = []
        self.runner = Runner(setup, self._notices.append)
        self.makes_video = self.runner.makes_video

    def start(self, defaults: Request) -> ModelInfo:
        """Load the weights, and run the kinds of request that compile kernels."""
        runner = self.runner
        request = self.least_request(defaults)
        runner.load()
        for notice in self._notices:
            self._notify(notice)
        request = replace(request, steps=_WARM_UP_STEPS)
        result = runner.run(request)
        first = result.clips[0][0]
        if request.image is None and not self.makes_video:
            with suppress(SurestepError):  # A model that cannot edit is still served.
                runner.run(replace(request, image=first))
            require_working_gpu(runner.device)
        probes = {"prompt": "a", "negative_prompt": "a", "image": first, "size": _BLANK_SIZE, "guidance": 2.0}
        pipe = runner.pipe
        return ModelInfo(
            inputs=[spell(name) for name, value in probes.items() if self._takes(request, {name: value})],
            loras=[name for name, _ in runner.setup.loras],
            size=first.size,
            frames=len(result.clips[0]),
            fps=result.fps,
            frame_step=getattr(
                pipe, "vae_scale_factor_temporal", getattr(pipe, "vae_temporal_compression_ratio", 1)
            ),
        )

    def least_request(self, defaults: Request) -> Request:
        """The defaults, with the inputs that the model cannot do without."""
        blank = Image.new("RGB", defaults.size or _BLANK_SIZE, "white")
        spare: dict[str, Any] = {"prompt": "a", "image": blank, "mask": blank, "control_image": blank}
        request = replace(defaults, count=1)
        while True:
            try:
                self.check(request)
                return request
            except RequestError as error:
                if not (missing := spare.keys() & error.message.fields):
                    raise
                request = replace(request, **{name: spare.pop(name) for name in missing})

    def _takes(self, request: Request, fields: dict[str, Any]) -> bool:
        try:
            self.check(replace(request, **fields))
        except RequestError:
            return False
        return True

    def check(self, request: Request) -> None:
        self.runner.check(request)

    def run(self, request: Request, on_step: OnStep) -> Output:
        self._notices.clear()
        try:
            result = self.runner.run(request, on_step)
        except Exception:
            require_working_gpu(self.runner.device)
            raise
        return Output(result, [notice.render(spell) for notice in self._notices])

    def stop(self) -> None:
        """The weights go with the process."""


def require_working_gpu(device: torch.device) -> None:
    if cause := why_gpu_is_lost(device):
        raise GpuLostError(f"the CUDA context is dead: {cause}")
