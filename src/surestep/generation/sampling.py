"""Turn a request into a pipeline's arguments, run it, and write the result."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps

import surestep
from surestep.errors import SurestepError, one_line
from surestep.generation import loading, writing
from surestep.generation.paths import require_writable
from surestep.generation.request import Request
from surestep.utils.files import open_image

_UNCONDITIONAL_STEPS, _UNCONDITIONAL_COUNT = 20, 16
_COUNTS = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")
_FRAMES_DECODED_AT_ONCE = 8
_SIZE_STEP = 8


def sample(request: Request, out: Path | None) -> Path:
    kind = loading.pipeline_class(request.model, from_image=request.image is not None)
    arguments = arguments_for(request, kind)
    out = out or Path(f"surestep{suffix_of(kind)}")
    require_output(out, kind)
    pipe = load_accelerated(kind, request, loading.own_device())
    write(pipe, draw(pipe, request, arguments), out)
    return out


def load_accelerated(kind: Any, request: Request, device: torch.device) -> Any:
    return surestep.accelerate(loading.load(kind, request.model, device), step_cache=request.step_cache)


def draw(pipe: Any, request: Request, arguments: dict[str, Any]) -> Any:
    """A list of clips, each a list of frames. An image is a clip of one."""
    try:
        result = pipe(**arguments)
    except torch.OutOfMemoryError as error:
        raise SurestepError("the GPU ran out of memory: lower --size, --frames or --count") from error
    except ValueError as error:  # How pipelines reject their arguments.
        raise SurestepError(f"{type(pipe).__name__} refused the request: {one_line(error)}") from error
    clips = result.frames if makes_video(type(pipe)) else [[image] for image in result.images]
    # Some pipelines round a size or a length, or ignore the count, and say nothing.
    for option, asked, made in (
        ("size", request.size and "{}x{}".format(*request.size), "{}x{}".format(*clips[0][0].size)),
        ("frames", request.frames, len(clips[0])),
        ("count", request.count, len(clips)),
    ):
        if asked not in (None, made):
            print(f"surestep: {type(pipe).__name__} made --{option} {made}, not {asked}", file=sys.stderr)
    return clips


def write(pipe: Any, clips: Any, path: Path) -> None:
    if makes_video(type(pipe)):
        writing.write_video(clips, path, _frames_a_second(pipe))
    else:
        writing.write_images([image for [image] in clips], path)


def arguments_for(request: Request, kind: Any) -> dict[str, Any]:
    image = None if request.image is None else open_image(request.image)
    takes = loading.parameters_of(kind)
    arguments: dict[str, Any] = {
        "generator": torch.Generator().manual_seed(request.seed),
        "output_type": "pil",
    }
    if "batch_size" in takes:
        arguments |= {"num_inference_steps": _UNCONDITIONAL_STEPS, "batch_size": _UNCONDITIONAL_COUNT}
    if "decode_chunk_size" in takes:
        arguments["decode_chunk_size"] = _FRAMES_DECODED_AT_ONCE

    def give(option: str, name: str, value: Any) -> None:
        if value is not None:
            if name not in takes:
                raise SurestepError(f"{request.model} is a {kind.__name__}, which takes no --{option}")
            arguments[name] = value

    for name, value in (("prompt", request.prompt), ("image", image)):
        give(name, name, value)
        if value is None and name in takes:
            raise SurestepError(f"{request.model} needs --{name}")
    give("steps", "num_inference_steps", request.steps)
    give("frames", "num_frames", request.frames)
    give("count", next((name for name in _COUNTS if name in takes), _COUNTS[0]), request.count)
    if request.size is not None:
        width, height = request.size
        if image is None or "width" in takes:
            give("size", "width", width)
            give("size", "height", height)
        if width % _SIZE_STEP or height % _SIZE_STEP:
            raise SurestepError(f"--size must be in multiples of {_SIZE_STEP}, not {width}x{height}")
        if image is not None:
            arguments["image"] = ImageOps.fit(image, request.size)
    return arguments


def suffix_of(kind: Any) -> str:
    return ".mp4" if makes_video(kind) else ".png"


def require_output(out: Path, kind: Any) -> None:
    if out.suffix.lower() != suffix_of(kind):
        product = "a video" if makes_video(kind) else "images"
        raise SurestepError(f"cannot write {out}: this model makes {product}; name a {suffix_of(kind)} file")
    require_writer(kind)
    require_writable(out)


def require_writer(kind: Any) -> None:
    if makes_video(kind) and importlib.util.find_spec("av") is None:
        raise SurestepError("writing a video needs PyAV: pip install av")


def makes_video(kind: Any) -> bool:
    return "num_frames" in loading.parameters_of(kind)


def _frames_a_second(pipe: Any) -> int:
    """What the model was trained on. A pipeline does not say."""
    name = type(pipe).__name__
    if name.startswith("Wan"):
        return 24 if pipe.config.get("expand_timesteps") else 16  # That marks Wan 2.2's 5B model.
    return 8 if name.startswith("CogVideoX") else 7  # SVD is conditioned on 7 by default.
