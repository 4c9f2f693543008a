"""Turn a request into a pipeline's arguments, run it, and write the result."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps

import surestep
from surestep.cli import loading, writing
from surestep.cli.generate import Request
from surestep.cli.paths import require_writable
from surestep.errors import SurestepError, one_line

_UNCONDITIONAL_STEPS, _UNCONDITIONAL_COUNT = 20, 16
_COUNTS = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")
_FRAMES_DECODED_AT_ONCE = 8
_SIZE_STEP = 8


def sample(request: Request) -> Path:
    kind = loading.pipeline_class(request.model, from_image=request.image is not None)
    arguments = _arguments(request, kind)
    is_video = "num_frames" in loading.parameters_of(kind)
    out = _output_path(request.out, is_video)
    pipe = surestep.accelerate(loading.load(kind, request.model))
    try:
        result = pipe(**arguments)
    except torch.OutOfMemoryError as error:
        raise SurestepError("the card ran out of memory: lower --size, --frames or --count") from error
    except ValueError as error:  # How pipelines reject their arguments.
        raise SurestepError(f"{kind.__name__} refused the request: {one_line(error)}") from error
    if is_video:
        writing.write_video(result.frames, out)
    else:
        writing.write_pictures(result.images, out)
    return out


def _arguments(request: Request, kind: Any) -> dict[str, Any]:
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

    for name, value in (("prompt", request.prompt), ("image", request.image)):
        give(name, name, value)
        if value is None and name in takes:
            raise SurestepError(f"{request.model} needs --{name}")
    give("steps", "num_inference_steps", request.steps)
    give("frames", "num_frames", request.frames)
    give("count", next((name for name in _COUNTS if name in takes), _COUNTS[0]), request.count)
    if request.size is not None:
        width, height = request.size
        if request.image is None or "width" in takes:
            give("size", "width", width)
            give("size", "height", height)
        if width % _SIZE_STEP or height % _SIZE_STEP:
            raise SurestepError(f"--size must be in multiples of {_SIZE_STEP}, not {width}x{height}")
        if request.image is not None:
            arguments["image"] = ImageOps.fit(request.image, request.size)
    return arguments


def _output_path(out: Path | None, is_video: bool) -> Path:
    suffix, product = (".mp4", "a video") if is_video else (".png", "pictures")
    out = out or Path(f"surestep{suffix}")
    if out.suffix.lower() != suffix:
        raise SurestepError(f"cannot write {out}: this model makes {product}; name a {suffix} file")
    if is_video and importlib.util.find_spec("av") is None:
        raise SurestepError("writing a video needs PyAV: pip install av")
    require_writable(out)
    return out
