"""What `draw` returns, as numbers to compare."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surestep.errors import SurestepError

# Unclamped images overshoot a little. Those from -1 to 1, or from 0 to 255, go far beyond.
_OVERSHOOT = 0.5


def pixels_of(drawn: Any) -> list[Tensor]:
    pixels = list(_flatten(drawn))
    if not sum(map(Tensor.numel, pixels)):
        raise SurestepError("draw returned no images: let it return the pipeline's images or frames")
    return pixels


def require_unit_range(pixels: list[Tensor]) -> None:
    low, high = min(each.min().item() for each in pixels), max(each.max().item() for each in pixels)
    if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise SurestepError(f"draw returned values from {low:.3g} to {high:.3g}: scale its images to 0 to 1")


def psnr(result: list[Tensor], reference: list[Tensor]) -> float:
    """From the mean error over all pixels, as `compare` gives it."""
    if [each.shape for each in result] != [each.shape for each in reference]:
        raise SurestepError("draw returned other images, or other sizes, than in its first run")
    total = sum((ours - theirs).square().sum().item() for ours, theirs in zip(result, reference, strict=True))
    if math.isnan(total) or math.isinf(total):
        return -math.inf
    return -10 * math.log10(total / sum(map(Tensor.numel, reference))) if total else math.inf


def _flatten(value: Any) -> Iterable[Tensor]:
    if isinstance(value, Image.Image):
        value = np.array(value.convert("RGB"))
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        if value.numel():
            yield value.detach().to("cpu", torch.float32) / (255 if value.dtype == torch.uint8 else 1)
    elif isinstance(value, Mapping) and (key := next((k for k in ("images", "frames") if k in value), None)):
        yield from _flatten(value[key])  # A pipeline's whole output.
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        for item in value:
            yield from _flatten(item)
    else:
        raise SurestepError(f"draw must return images or frames, not a {type(value).__name__}")
