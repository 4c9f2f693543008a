"""Pick the class of pipeline that takes a request's inputs, and build it on the weights of another."""

import copy
import inspect
import re
from typing import Any, NamedTuple

import diffusers

from surestep.generation.checkpoints import REQUIRED, Checkpoint
from surestep.generation.messages import Field, RequestError
from surestep.generation.request import Request

_NAME = re.compile(r"(.*?)(ControlNet(?:Union)?)?(Img2Img|Inpaint(?:ing)?|ImageToVideo)?(?:Pipeline)?")
# They read a list of images as references. To any other, it is a batch.
_TAKE_REFERENCES = ("Flux2", "QwenImageEditPlus", "QwenImage21", "ZImageOmni")
_EDIT_OR_DRAW = ("Flux2", "FluxKontext", "QwenImage21", "ZImageOmni")


class Task(NamedTuple):
    cls: Any
    # Those of its call, with their defaults.
    parameters: dict[str, Any]
    # The parameter for each of the fields `image`, `mask` and `control_image` that it takes.
    inputs: dict[str, str]
    makes_video: bool

    @property
    def takes_references(self) -> bool:
        return (
            self.cls.__name__.startswith(_TAKE_REFERENCES) or self.inputs.get("image") == "reference_images"
        )


def task_of(checkpoint: Checkpoint, cls: Any) -> Task:
    parameters = checkpoint.parameters_of(cls)
    inputs = {
        "image": "image" if "image" in parameters else "reference_images",
        "mask": "mask_image",
        "control_image": "control_image",
    }
    if "ControlNet" in cls.__name__ and "control_image" not in parameters:
        inputs = {"control_image": "image"}
    inputs = {field: name for field, name in inputs.items() if name in parameters}
    return Task(cls, parameters, inputs, checkpoint.makes_video(cls))


def choose_task(checkpoint: Checkpoint, request: Request, controlnet: Any = None) -> Task:
    """`controlnet` is the class of one that has been added to the checkpoint."""
    for field in ("mask", "strength"):
        if request.image is None and getattr(request, field) is not None:
            raise RequestError(Field(field), " needs ", Field("image"))
    own = task_of(checkpoint, checkpoint.cls)
    if request.images and request.control_image is None and own.inputs == {"control_image": "image"}:
        own = own._replace(inputs={"image": "image"})  # As diffusers names it.
    given = [field for field in ("image", "mask", "control_image") if getattr(request, field) is not None]
    candidates = [own]
    if not checkpoint.is_modular:
        candidates += [task_of(checkpoint, cls) for cls in _siblings(checkpoint, request, controlnet)]
    task = next((task for task in candidates if task.inputs.keys() >= set(given)), None)
    if task is None:
        field = next(field for field in reversed(given) if field not in own.inputs)
        if field == "control_image" and controlnet is None and with_controlnet(own.cls, None):
            raise RequestError(Field("control_image"), " needs ", Field("controlnet"))
        raise RequestError(f"{checkpoint.name} is a {own.cls.__name__}, which takes no ", Field(field))
    for field in task.inputs:
        if field not in given and _is_needed(checkpoint, task, field):
            raise RequestError(f"{checkpoint.name} needs ", Field(field))
    return task


def with_controlnet(cls: Any, controlnet: Any, ending: str | None = None) -> Any:
    """The class that adds such a ControlNet to `cls`, or None."""
    family, _, own_ending = _split(cls)
    middle = "ControlNetUnion" if controlnet and "Union" in controlnet.__name__ else "ControlNet"
    return getattr(diffusers, f"{family}{middle}{own_ending if ending is None else ending}Pipeline", None)


def _siblings(checkpoint: Checkpoint, request: Request, controlnet: Any) -> list[Any]:
    family, middle, ending = _split(checkpoint.cls)
    if request.mask is not None:
        ending = "Inpaint"
    elif request.image is not None and not ending:
        # Other video models have weights of their own for it.
        animates = family.startswith("LTX") or checkpoint.index.get("expand_timesteps")
        ending = "ImageToVideo" if animates else "Img2Img"
    if request.control_image is not None and controlnet is not None:
        cls = with_controlnet(checkpoint.cls, controlnet, ending)
    else:
        cls = getattr(diffusers, f"{family}{middle}{ending}Pipeline", None)
    return [] if cls is None else [cls]


def _split(cls: Any) -> tuple[str, ...]:
    match = _NAME.fullmatch(cls.__name__)
    assert match is not None
    return match.groups("")


def _is_needed(checkpoint: Checkpoint, task: Task, field: str) -> bool:
    """Most pipelines give a default of None even to an image that they cannot do without."""
    name = task.inputs[field]
    if task.parameters[name] is REQUIRED:
        return True
    if checkpoint.is_modular or name == "reference_images":
        return False
    if field != "image" or _split(task.cls)[1:] != ("", ""):
        return True
    if task.cls.__name__.startswith(_EDIT_OR_DRAW):
        return False
    from diffusers.pipelines import auto_pipeline  # It imports every pipeline, which takes seconds.

    return task.cls not in auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()


def build_on(pipe: Any, cls: Any, **parts: Any) -> Any:
    """A pipeline that shares the models of `pipe`. diffusers' `from_pipe` would cast them."""
    known = {**pipe.config, **pipe.components, **parts}
    known["scheduler"] = copy.deepcopy(known.get("scheduler"))  # Some constructors change its config.
    return cls(
        **{
            name: known.get(name)
            for name, parameter in inspect.signature(cls).parameters.items()
            if name in known or parameter.default is REQUIRED
        }
    )
