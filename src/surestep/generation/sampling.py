"""Turn a request into a pipeline's arguments, run it, and write the result."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps

import surestep
from surestep.errors import SurestepError, one_line
from surestep.generation import loading, writing
from surestep.generation.messages import Field, Message, Notify, RequestError
from surestep.generation.paths import require_writable
from surestep.generation.request import Request
from surestep.utils.distributed import select_device
from surestep.utils.files import open_image

_UNCONDITIONAL_STEPS, _UNCONDITIONAL_COUNT = 20, 16
_COUNT_PARAMETERS = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")
_DECODE_CHUNK_SIZE = 8
_SIZE_MULTIPLE = 8
_DEFAULT_FPS = 7  # SVD is conditioned on it by default.


def sample(request: Request, out: Path | None, notify: Notify) -> Path:
    cls = loading.pipeline_class(request.model, from_image=request.image is not None)
    arguments = arguments_for(request, cls)
    out = out or Path(f"surestep{suffix_of(cls)}")
    require_output(out, cls)
    pipe = load_accelerated(cls, request, select_device(), notify)
    write(pipe, run_pipeline(pipe, request, arguments, notify), out)
    return out


def load_accelerated(cls: Any, request: Request, device: torch.device, notify: Notify) -> Any:
    pipe = loading.load_on_cpu(cls, request.model, device)
    if loading.fits(pipe, device):
        return surestep.accelerate(pipe.to(device), step_cache=request.step_cache)
    notify(Message("not enough VRAM for all weights; streaming the rest from host RAM"))
    with torch.cuda.device(device):
        return surestep.accelerate(pipe, step_cache=request.step_cache, vram="auto")


def run_pipeline(pipe: Any, request: Request, arguments: dict[str, Any], notify: Notify) -> Any:
    """A list of clips, each a list of frames. An image is a clip of one."""
    try:
        result = pipe(**arguments)
    except torch.OutOfMemoryError as error:
        raise RequestError(
            "the GPU ran out of memory; lower ", Field("size"), ", ", Field("frames"), " or ", Field("count")
        ) from error
    except ValueError as error:  # How pipelines reject their arguments.
        raise SurestepError(f"{type(pipe).__name__} refused the request: {one_line(error)}") from error
    clips = result.frames if makes_video(type(pipe)) else [[image] for image in result.images]
    # Some pipelines round a size or a length, or ignore the count, and say nothing.
    for field, asked, made in (
        ("size", request.size and "{}x{}".format(*request.size), "{}x{}".format(*clips[0][0].size)),
        ("frames", request.frames, len(clips[0])),
        ("count", request.count, len(clips)),
    ):
        if asked not in (None, made):
            notify(Message(f"{type(pipe).__name__} made ", Field(field), f" {made}, not {asked}"))
    return clips


def write(pipe: Any, clips: Any, path: Path) -> None:
    if makes_video(type(pipe)):
        writing.write_video(clips, path, _fps_of(pipe))
    else:
        writing.write_images([image for [image] in clips], path)


def arguments_for(request: Request, cls: Any) -> dict[str, Any]:
    image = None if request.image is None else open_image(request.image)
    parameters = loading.parameters_of(cls)
    arguments: dict[str, Any] = {
        "generator": torch.Generator().manual_seed(request.seed),
        "output_type": "pil",
    }
    if "batch_size" in parameters:
        arguments |= {"num_inference_steps": _UNCONDITIONAL_STEPS, "batch_size": _UNCONDITIONAL_COUNT}
    if "decode_chunk_size" in parameters:
        arguments["decode_chunk_size"] = _DECODE_CHUNK_SIZE

    def pass_on(field: str, name: str, value: Any) -> None:
        if value is not None:
            if name not in parameters:
                raise RequestError(f"{request.model} is a {cls.__name__}, which takes no ", Field(field))
            arguments[name] = value

    for name, value in (("prompt", request.prompt), ("image", image)):
        pass_on(name, name, value)
        if value is None and name in parameters:
            raise RequestError(f"{request.model} needs ", Field(name))
    pass_on("steps", "num_inference_steps", request.steps)
    pass_on("frames", "num_frames", request.frames)
    count_parameter = next((name for name in _COUNT_PARAMETERS if name in parameters), _COUNT_PARAMETERS[0])
    pass_on("count", count_parameter, request.count)
    if request.size is not None:
        width, height = request.size
        if image is None or "width" in parameters:
            pass_on("size", "width", width)
            pass_on("size", "height", height)
        if width % _SIZE_MULTIPLE or height % _SIZE_MULTIPLE:
            raise RequestError(
                Field("size"), f" must be in multiples of {_SIZE_MULTIPLE}, not {width}x{height}"
            )
        if image is not None:
            arguments["image"] = ImageOps.fit(image, request.size)
    return arguments


def suffix_of(cls: Any) -> str:
    return ".mp4" if makes_video(cls) else ".png"


def require_output(out: Path, cls: Any) -> None:
    if out.suffix.lower() != suffix_of(cls):
        output = "a video" if makes_video(cls) else "images"
        raise SurestepError(f"cannot write {out}: this model makes {output}; name a {suffix_of(cls)} file")
    require_writer(cls)
    require_writable(out)


def require_writer(cls: Any) -> None:
    if makes_video(cls) and importlib.util.find_spec("av") is None:
        raise SurestepError("writing a video needs PyAV: pip install av")


def makes_video(cls: Any) -> bool:
    return "num_frames" in loading.parameters_of(cls)


def _fps_of(pipe: Any) -> int:
    """What the model was trained on. A pipeline does not say."""
    from surestep.models import find_spec

    spec = find_spec(pipe.vae) if hasattr(pipe, "vae") else None
    return spec.fps(pipe.vae.config) if spec and spec.fps else _DEFAULT_FPS
