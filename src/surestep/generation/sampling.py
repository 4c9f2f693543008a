"""Call a pipeline once, and read what it returns."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from surestep.errors import SurestepError, one_line
from surestep.generation import steps
from surestep.generation.messages import Field, Message, Notify, OutOfMemoryError, RequestError
from surestep.generation.request import Request
from surestep.generation.result import Audio
from surestep.utils.distributed import explain_failed_collectives

# What they were trained on, for a VAE that has no spec, or none on an older diffusers.
_FPS = {"AnimateDiff": 8, "CogVideoX": 8, "Wan": 16, "HunyuanVideo": 24, "Mochi": 30}
_DEFAULT_FPS = 7
_COGVIDEOX_15_FPS = 16
# On a CPU and on MPS, an OOM is a plain RuntimeError.
_OOM_TEXTS = ("can't allocate memory", "not enough memory", "out of memory")


@contextmanager
def explain_failure(name: str, request: Request) -> Iterator[None]:
    """`name` is the pipeline's."""
    cancelled = None
    try:
        with explain_failed_collectives():
            yield
    except steps.Cancelled as carrier:
        cancelled = carrier.error
    except SurestepError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and any(text in str(error) for text in _OOM_TEXTS)
        ):
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            sizes = Field("size"), ", ", Field("frames"), " or ", Field("count")
            raise OutOfMemoryError("the device ran out of memory; lower ", *sizes) from error
        # A ValueError is how pipelines reject their arguments, but they check the types of few.
        if isinstance(error, ValueError) or (request.arguments and isinstance(error, TypeError)):
            raise RequestError(f"{name} refused the request: {one_line(error)}") from error
        raise SurestepError(f"{name} failed: {one_line(error)}") from error
    if cancelled is not None:
        raise cancelled


def seed_globally(seed: int, device: torch.device) -> None:
    """Some pipelines draw noise without their generator. `torch.manual_seed` takes milliseconds."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def using(pipe: Any, **parts: Any) -> Iterator[None]:
    """Other parts for one call, such as a scheduler. Assigning them would change the config too."""
    own = {name: getattr(pipe, name) for name in parts}
    vars(pipe).update(parts)
    try:
        yield
    finally:
        vars(pipe).update(own)


def clips_in(output: Any, makes_video: bool) -> list[list[Any]]:
    if not makes_video:
        return [[image] for image in output.get("images")]
    return [list(clip) for clip in output.get("frames") or output.get("videos")]


def audio_in(output: Any, pipe: Any, notify: Notify) -> list[Audio] | None:
    if (sounds := output.get("audio")) is None:
        return None
    if getattr(pipe, "vocoder", None) is None:
        notify(Message(f"the sound of {type(pipe).__name__} is left out, since its sample rate is unknown"))
        return None
    return [Audio(sound.float().cpu().numpy(), pipe.vocoder.config.output_sampling_rate) for sound in sounds]


def own_fps(pipe: Any) -> int:
    from surestep.models import find_spec

    name = type(pipe).__name__
    if name.startswith("CogVideoX") and pipe.transformer.config.get("patch_size_t"):
        return _COGVIDEOX_15_FPS
    spec = find_spec(pipe.vae) if hasattr(pipe, "vae") else None
    if spec and spec.fps:
        return spec.fps(pipe.vae.config)
    return next((fps for family, fps in _FPS.items() if name.startswith(family)), _DEFAULT_FPS)


def report_changes(pipe: Any, request: Request, clips: list[list[Any]], notify: Notify) -> None:
    """Some pipelines round a size or a length, or ignore the count, and say nothing."""
    for field, asked, made in (
        ("size", request.size and "{}x{}".format(*request.size), "{}x{}".format(*clips[0][0].size)),
        ("frames", request.frames, len(clips[0])),
        ("count", request.count, len(clips)),
    ):
        if asked not in (None, made):
            notify(Message(f"{type(pipe).__name__} made ", Field(field), f" {made}, not {asked}"))
