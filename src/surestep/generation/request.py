"""The settings of one image or video, with the checks that need no model."""

import re
from dataclasses import dataclass
from pathlib import Path

from surestep.generation.messages import Field, RequestError


@dataclass(frozen=True)
class Request:
    """The field names are hashed into output file names. A new field must default to None."""

    model: str
    prompt: str | None
    image: Path | None
    steps: int | None
    size: tuple[int, int] | None  # width, height
    frames: int | None
    seed: int
    count: int | None
    step_cache: int | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "frames", "count", "step_cache"):
            if (number := getattr(self, name)) is not None and number < 1:
                raise RequestError(Field(name), f" must be at least 1, not {number}")
        if not 0 <= self.seed < 2**63:
            raise RequestError(Field("seed"), f" must be from 0 to 2^63 - 1, not {self.seed}")


def parse_size(size: str | None) -> tuple[int, int] | None:
    if size is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]*)[xX×]([1-9][0-9]*)", size)
    if match is None:
        raise RequestError(Field("size"), f" must be WIDTHxHEIGHT, such as 1024x576, not {size!r}")
    return int(match[1]), int(match[2])
