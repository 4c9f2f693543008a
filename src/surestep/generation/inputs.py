"""Read a request's images, and bring them to the size of the result."""

import math
from typing import Any

from PIL import Image, ImageOps

from surestep.generation.messages import Field, Message, Notify, RequestError
from surestep.generation.request import MAX_SIDE, Request
from surestep.generation.tasks import Task
from surestep.utils.files import open_image, open_mask

_SIZE_MULTIPLE = 8
# A camera's photo is far larger than any model can redraw.
_MAX_PIXELS_FROM_IMAGE = 2048**2
_ASPECT_TOLERANCE = 0.02


def image_arguments(request: Request, task: Task, has_unet: bool, notify: Notify) -> dict[str, Any]:
    """The arguments for the images and the size."""
    images = {
        field: (open_mask if field == "mask" else open_image)(source)
        for field in task.inputs
        if (source := getattr(request, field)) is not None
    }
    if "mask" in images:
        _check_mask(images["mask"], images["image"])
    size = request.size
    if size is not None:
        if not images and "width" not in task.parameters:
            raise RequestError(f"{task.cls.__name__} takes no ", Field("size"))
        if size[0] % _SIZE_MULTIPLE or size[1] % _SIZE_MULTIPLE:
            problem = " must be in multiples of {}, not {}x{}".format(_SIZE_MULTIPLE, *size)
            raise RequestError(Field("size"), problem)
    elif images:
        # A transformer's patches are two latents wide.
        size = _size_from(images, task, _SIZE_MULTIPLE * (1 if has_unet else 2), notify)
    arguments: dict[str, Any] = {
        task.inputs[field]: image if size is None else ImageOps.fit(image, size)
        for field, image in images.items()
    }
    if size is not None and "width" in task.parameters:
        arguments["width"], arguments["height"] = size
    if request.more_images or task.inputs.get("image") == "reference_images":
        _add_more_images(arguments, request, task, size)
    return arguments


def _size_from(images: dict[str, Image.Image], task: Task, multiple: int, notify: Notify) -> Any:
    """Left to itself, a pipeline would stretch the image to its default size."""
    if task.makes_video:
        default = task.parameters.get("width"), task.parameters.get("height")
        return default if all(isinstance(side, int) for side in default) else None
    if images.keys() == {"image"} and ("strength" not in task.parameters or task.takes_references):
        return None  # It is a reference, and the pipeline has its own rule.
    width, height = next(iter(images.values())).size
    scale = min(1, math.sqrt(_MAX_PIXELS_FROM_IMAGE / (width * height)), MAX_SIDE / max(width, height))
    size = tuple(max(1, int(side * scale) // multiple) * multiple for side in (width, height))
    if scale < 1:
        change = "the image is scaled from {}x{} to {}x{}; choose another size with "
        notify(Message(change.format(width, height, *size), Field("size")))
    return size


def _check_mask(mask: Image.Image, image: Image.Image) -> None:
    if not math.isclose(mask.width / mask.height, image.width / image.height, rel_tol=_ASPECT_TOLERANCE):
        sizes = " is {}x{}, which is not the shape of the {}x{} image".format(*mask.size, *image.size)
        raise RequestError(Field("mask"), sizes)
    if not any(mask.histogram()[128:]):
        raise RequestError(
            Field("mask"), " is empty; make it white or transparent where the image should change"
        )


def _add_more_images(arguments: dict[str, Any], request: Request, task: Task, size: Any) -> None:
    name, others = task.inputs["image"], [open_image(source) for source in request.more_images or ()]
    if task.takes_references and request.mask is None:
        if name in arguments:
            arguments[name] = [arguments[name], *others]
    elif "last_image" in task.parameters and len(others) == 1:
        arguments["last_image"] = ImageOps.fit(others[0], size or arguments[name].size)
    else:
        most = "a first and a last" if "last_image" in task.parameters else "only one"
        raise RequestError(f"{task.cls.__name__} takes {most} ", Field("image"), f", not {1 + len(others)}")
