"""The settings of one image or video, with the checks that need no model."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from surestep.generation.messages import Field, RequestError, shorten

if TYPE_CHECKING:
    from PIL.Image import Image

InputImage: TypeAlias = "Path | Image"

MAX_SIDE = 8192
MAX_STEPS = 1000
MAX_FRAMES = 2048
MAX_COUNT = 1024
MAX_FPS = 240
# Over all frames and samples. As 8-bit RGB, this is 6 GiB.
MAX_PIXELS = 2**31
MAX_PROMPT_LENGTH = 32_000
MAX_IMAGES = 16
MAX_LORAS = 16
MAX_NESTING = 8


@dataclass(frozen=True)
class Request:
    """The field names are hashed into output file names. A new field must default to None.

    `model` and `step_cache` are here for that hash. A `Runner` takes them from its `Setup`.
    """

    model: str
    prompt: str | None = None
    image: InputImage | None = None
    steps: int | None = None
    size: tuple[int, int] | None = None  # width, height
    frames: int | None = None
    seed: int = 0
    count: int | None = None
    step_cache: int | None = None
    negative_prompt: str | None = None
    guidance: float | None = None
    strength: float | None = None
    # Its transparent pixels are repainted, or if it has none, its white ones.
    mask: InputImage | None = None
    control_image: InputImage | None = None
    # Those after `image`: further references, or a video's last frame.
    more_images: tuple[InputImage, ...] | None = None
    # Each has a scale, and a name from `Setup.loras`. Any other name is taken as a file or a name on the Hub.
    loras: tuple[tuple[str, float], ...] | None = None
    scheduler: str | None = None
    flow_shift: float | None = None
    fps: float | None = None
    # Any other arguments of the pipeline, as JSON values.
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        require_range("steps", self.steps, 1, MAX_STEPS)
        require_range("frames", self.frames, 1, MAX_FRAMES)
        require_range("count", self.count, 1, MAX_COUNT)
        require_range("step_cache", self.step_cache, 1)
        require_range("fps", self.fps, 1, MAX_FPS)
        require_range("guidance", self.guidance, 0, 1000)
        require_range("strength", self.strength, 0.001, 1)
        require_range("flow_shift", self.flow_shift, 0.001, 1000)
        if not 0 <= self.seed < 2**63:
            raise RequestError(Field("seed"), f" must be from 0 to 2^63 - 1, not {shorten(self.seed)}")
        for name in ("prompt", "negative_prompt"):
            _require_text(name, getattr(self, name) or "")
        self._check_size()
        self._check_images()
        self._check_loras()
        _require_plain(dict(self.arguments or {}), MAX_NESTING)

    @property
    def images(self) -> tuple[InputImage, ...]:
        return () if self.image is None else (self.image, *(self.more_images or ()))

    def _check_size(self) -> None:
        if self.size is None:
            return
        width, height = self.size
        if not all(1 <= side <= MAX_SIDE for side in self.size):
            raise RequestError(Field("size"), f" must be from 1 to {MAX_SIDE} a side, not {width}x{height}")
        if (pixels := width * height * (self.frames or 1) * (self.count or 1)) > MAX_PIXELS:
            problem = f"the result would have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}; lower "
            raise RequestError(problem, Field("size"), ", ", Field("frames"), " or ", Field("count"))

    def _check_images(self) -> None:
        if self.image is None and self.more_images:
            raise RequestError("further images need a first ", Field("image"))
        if len(self.images) > MAX_IMAGES:
            raise RequestError(Field("image"), f" takes at most {MAX_IMAGES} images, not {len(self.images)}")

    def _check_loras(self) -> None:
        names = [name for name, _ in self.loras or ()]
        if len(names) > MAX_LORAS:
            raise RequestError(Field("lora"), f" takes at most {MAX_LORAS} LoRAs, not {len(names)}")
        for name, scale in self.loras or ():
            if names.count(name) > 1:
                raise RequestError(Field("lora"), f" names {shorten(name)} twice; give it once, with a scale")
            if not -100 <= scale <= 100:
                raise RequestError(Field("lora"), f" needs a scale from -100 to 100, not {shorten(scale)}")


def require_range(field: str, number: float | None, least: float, most: float = math.inf) -> None:
    if number is not None and not least <= number <= most:  # NaN is in no range.
        bound = f"at most {most}" if number > most else f"at least {least}"
        raise RequestError(Field(field), f" must be {bound}, not {shorten(number)}")


def _require_text(field: str, text: str) -> None:
    if len(text) > MAX_PROMPT_LENGTH:
        raise RequestError(Field(field), f" has {len(text):,} characters; the limit is {MAX_PROMPT_LENGTH:,}")
    if re.search("[\ud800-\udfff]", text):  # What Python makes of bytes that it cannot decode.
        raise RequestError(Field(field), f" is not valid UTF-8: {shorten(text)}")


def _require_plain(value: Any, levels: int) -> None:
    if isinstance(value, str):
        _require_text("set", value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(Field("set"), f" takes only finite numbers, not {value}")
    elif isinstance(value, dict | list | tuple):
        if not levels:
            raise RequestError(Field("set"), f" is nested more than {MAX_NESTING} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            _require_plain(item, levels - 1)


def parse_size(size: str | None) -> tuple[int, int] | None:
    if size is None:
        return None
    match = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*[xX×]\s*([1-9][0-9]{0,8})\s*", size)
    if match is None:
        raise RequestError(Field("size"), f" must be WIDTHxHEIGHT, such as 1024x576, not {shorten(size)}")
    return int(match[1]), int(match[2])


def parse_lora(text: str) -> tuple[str, float]:
    """From `FILE` or `FILE:SCALE`."""
    name, _, scale = text.rpartition(":")
    try:
        return (name, float(scale.replace(",", "."))) if name else (text, 1.0)
    except ValueError:
        return text, 1.0


def parse_argument(text: str) -> tuple[str, Any]:
    """From `KEY=VALUE`. The value is JSON, or else text."""
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise RequestError(Field("set"), f" must be KEY=VALUE, such as eta=0.5, not {shorten(text)}")
    # As Python and spreadsheets spell them. Taken as text, "False" would be true.
    spelled = {"true": "true", "false": "false", "none": "null"}.get(value.strip().lower(), value)
    try:
        return key.strip(), json.loads(spelled)
    except RecursionError as error:
        raise RequestError(Field("set"), f" is nested more than {MAX_NESTING} levels deep") from error
    except ValueError:
        return key.strip(), value
