"""Turn a request into a pipeline's arguments."""

import difflib
from typing import Any

import torch

from surestep.generation.checkpoints import REQUIRED, Checkpoint
from surestep.generation.inputs import image_arguments
from surestep.generation.messages import Field, Message, Notify, RequestError, shorten
from surestep.generation.request import Request
from surestep.generation.tasks import Task

_UNCONDITIONAL_STEPS, _UNCONDITIONAL_COUNT = 20, 16
_DECODE_CHUNK_SIZE = 8
# The names that pipelines give to each field. The first that a pipeline has is the one.
_PARAMETERS = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "steps": ("num_inference_steps",),
    "frames": ("num_frames",),
    "count": ("num_videos_per_prompt", "num_images_per_prompt", "batch_size"),
    "strength": ("strength",),
    "guidance": ("guidance_scale", "max_guidance_scale"),
    "fps": ("frame_rate", "fps"),
}
# `set` would get past the checks of these fields.
_FIELDS = {name: field for field, names in _PARAMETERS.items() if field != "guidance" for name in names} | {
    "width": "size",
    "height": "size",
    "generator": "seed",
    "image": "image",
    "mask_image": "mask",
    "control_image": "control_image",
}
_RESERVED = ("output_type", "return_dict", "callback")


def arguments_for(request: Request, checkpoint: Checkpoint, task: Task, notify: Notify) -> dict[str, Any]:
    parameters, has_unet = task.parameters, "unet" in checkpoint.parts
    arguments: dict[str, Any] = {
        "generator": torch.Generator().manual_seed(request.seed),
        "output_type": "pil",
    }
    if "batch_size" in parameters and "prompt" not in parameters:
        arguments |= {"num_inference_steps": _UNCONDITIONAL_STEPS, "batch_size": _UNCONDITIONAL_COUNT}
    if "decode_chunk_size" in parameters:
        arguments["decode_chunk_size"] = _DECODE_CHUNK_SIZE
    if request.prompt is None and "prompt" in parameters:
        raise RequestError(f"{checkpoint.name} needs ", Field("prompt"))
    # The file takes any frame rate, and a guider the guidance.
    elsewhere = ["fps"] * task.makes_video + ["guidance"] * ("guider" in checkpoint.parts)
    for field in _PARAMETERS:
        if (value := getattr(request, field)) is None:
            continue
        if name := parameter_for(field, task):
            arguments[name] = value
        elif field not in elsewhere and value != "":
            raise RequestError(f"{checkpoint.name} is a {task.cls.__name__}, which takes no ", Field(field))
    for name, value in (request.arguments or {}).items():
        _check_other(name, value, request, task)
        arguments[name] = value
    arguments |= image_arguments(request, task, has_unet, notify)
    if missing := [name for name in parameters if parameters[name] is REQUIRED and name not in arguments]:
        raise RequestError(f"{checkpoint.name} needs {missing[0]}; give it with ", Field("set"))
    if has_unet and request.image is not None:
        _require_a_step(parameters | arguments)
    _settle_negative_prompt(arguments, request, task, notify)
    return arguments


def parameter_for(field: str, task: Task) -> str | None:
    names = _PARAMETERS[field]
    if field == "guidance" and task.cls.__name__.startswith("QwenImage"):
        names = ("true_cfg_scale",)  # It ignores its `guidance_scale`.
    return next((name for name in names if name in task.parameters), None)


def _check_other(name: str, value: Any, request: Request, task: Task) -> None:
    settable = [it for it in task.parameters if it not in _FIELDS and not it.startswith(_RESERVED)]
    is_guidance = request.guidance is not None and name == parameter_for("guidance", task)
    if field := "guidance" if is_guidance else _FIELDS.get(name):
        raise RequestError(Field("set"), f" cannot give {name}; use ", Field(field))
    if name not in settable:
        close = difflib.get_close_matches(name[:100], settable, n=1)
        hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(settable)}"
        raise RequestError(
            f"{task.cls.__name__} has no argument {shorten(name)} for ", Field("set"), f"; {hint}"
        )
    default = task.parameters[name]
    if isinstance(default, int | float) and isinstance(value, str):
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise RequestError(Field("set"), f" needs {expected} for {name}, not {shorten(value)}")


def _require_a_step(values: dict[str, Any]) -> None:
    """A UNet's pipeline rounds the share of steps that it runs down."""
    steps, strength = values.get("num_inference_steps"), values.get("strength")
    if isinstance(steps, int) and isinstance(strength, float) and steps * strength < 1:
        problem = f"at a strength of {strength}, none of {steps} steps would run; raise "
        raise RequestError(problem, Field("steps"), " or ", Field("strength"))


def _settle_negative_prompt(arguments: dict[str, Any], request: Request, task: Task, notify: Notify) -> None:
    """Where guidance is `true_cfg_scale`, it and the negative prompt each do nothing without the other."""
    values = task.parameters | arguments
    name = "true_cfg_scale" if "true_cfg_scale" in values else "guidance_scale"
    if not isinstance(scale := values.get(name), int | float):
        return
    is_guided = scale > (0 if task.cls.__name__.startswith("ZImage") else 1)
    if request.negative_prompt and not is_guided:
        is_field = name == parameter_for("guidance", task)
        remedy = (Field("guidance"),) if is_field else (f"{name} with ", Field("set"))
        notify(Message(Field("negative_prompt"), f" has no effect at a scale of {scale:g}; raise ", *remedy))
    elif is_guided and "true_cfg_scale" in arguments and "negative_prompt" in values:
        arguments.setdefault("negative_prompt", " ")
