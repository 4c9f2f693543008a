"""Turn images into bytes where they lie, so that a quarter of the data crosses to the host."""

import weakref
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor

from surestep.runtime.patching import PICKLE_FORMAT, require_known_format


class Postprocess:
    """Stands in for a processor's `postprocess`, which its `postprocess_video` calls too."""

    def __init__(self, processor: Any, pickle_format: int = PICKLE_FORMAT, *_: Any) -> None:
        require_known_format(pickle_format)
        self._processor = weakref.ref(processor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._processor(), PICKLE_FORMAT)

    def __call__(self, image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
        processor: Any = self._processor()
        own = type(processor).postprocess
        if (
            output_type == "pil"
            and isinstance(image, Tensor)
            and image.dim() == 4
            and image.shape[1] in (3, 4)
        ):
            images = own(processor, image, "pt", *args, **kwargs)
            # Out of range, what a cast to bytes gives depends on the device.
            if images.numel() and bool(((images >= 0) & (images <= 1)).all()):
                return list(map(Image.fromarray, to_bytes(images).cpu().numpy()))
        return own(processor, image, output_type, *args, **kwargs)


def to_bytes(images: Tensor) -> Tensor:
    """From [samples, channels, height, width] in 0..1, rounded in fp32 as diffusers does."""
    samples, channels, height, width = images.shape
    out = images.new_empty((samples, height, width, channels), dtype=torch.uint8)
    for image, place in zip(images, out, strict=True):
        place.copy_((image.float() * 255).round_().permute(1, 2, 0))
    return out


def attach(pipeline: Any) -> None:
    for processor in _processors(pipeline):
        vars(processor).setdefault("postprocess", Postprocess(processor))


def detach(pipeline: Any) -> None:
    for processor in _processors(pipeline):
        if isinstance(vars(processor).get("postprocess"), Postprocess):
            del processor.postprocess


def _processors(pipeline: Any) -> list[Any]:
    return [value for value in vars(pipeline).values() if type(value) in (VaeImageProcessor, VideoProcessor)]
