"""What one image or video is asked to be, and the checks of that which need no model."""

import re
from dataclasses import dataclass
from pathlib import Path

from surestep.errors import SurestepError


@dataclass(frozen=True)
class Request:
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
        numbers = {
            "steps": self.steps,
            "frames": self.frames,
            "count": self.count,
            "step-cache": self.step_cache,
        }
        for name, number in numbers.items():
            if number is not None and number < 1:
                raise SurestepError(f"--{name} must be at least 1, not {number}")
        if not 0 <= self.seed < 2**63:
            raise SurestepError(f"--seed must be from 0 to 2^63 - 1, not {self.seed}")


def parse_size(size: str | None) -> tuple[int, int] | None:
    if size is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]*)[xX×]([1-9][0-9]*)", size)
    if match is None:
        raise SurestepError(f"--size must be WIDTHxHEIGHT, such as 1024x576, not {size!r}")
    return int(match[1]), int(match[2])
