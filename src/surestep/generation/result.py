"""What a run makes, and the settings that are stored with it."""

from __future__ import annotations

from dataclasses import dataclass, field
from os.path import exists
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from surestep.generation.request import Request
from surestep.generation.setup import Setup

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

SETTINGS_FORMAT = 1


class Audio(NamedTuple):
    # [channels, samples] in fp32, from -1 to 1.
    samples: np.ndarray
    rate: int


@dataclass(frozen=True)
class Result:
    # Each is a list of frames. An image is a clip of one.
    clips: list[list[Image]]
    # None for images.
    fps: float | None = None
    # One for each clip, if the model makes sound.
    audio: list[Audio] | None = None
    # JSON values, for a file's metadata.
    settings: dict[str, Any] = field(default_factory=dict)


def describe(setup: Setup, request: Request, **used: Any) -> dict[str, Any]:
    """By job key. `used` has what the pipeline chose. People share files, so no folder is named."""
    images = [_name_of(image) for image in request.images]
    settings = {
        "format": SETTINGS_FORMAT,
        "model": public_name(setup.model),
        **{name: getattr(request, name) for name in ("prompt", "negative_prompt", "seed", "count")},
        **{name: getattr(request, name) for name in ("guidance", "scheduler", "flow_shift")},
        **{name: value for name, value in used.items() if value is not None},
        "image": images[0] if len(images) == 1 else images or None,
        "mask": _name_of(request.mask),
        "control_image": _name_of(request.control_image),
        "lora": [f"{public_name(name)}:{scale:g}" for name, scale in request.loras or ()] or None,
        "set": dict(request.arguments or {}) or None,
        **{name: getattr(setup, name) for name in ("quantize", "attention", "step_cache")},
        "profile": _name_of(setup.profile),
        "controlnet": setup.controlnet and public_name(setup.controlnet),
    }
    return {name: value for name, value in settings.items() if value is not None}


def public_name(source: str) -> str:
    """A name on the Hub, or the last part of a path."""
    return Path(source).resolve().name if exists(source) else source


def _name_of(source: object) -> str | None:
    return None if source is None else source.name if isinstance(source, Path) else "upload"
