"""How a model is loaded and accelerated: what all requests to it share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from surestep.generation.messages import Field, RequestError, shorten
from surestep.generation.request import require_range
from surestep.runtime.options import Attention, Quantize
from surestep.utils.sizes import parse_size

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_CHOICES = {"dtype": tuple(DTYPES), "quantize": get_args(Quantize), "attention": get_args(Attention)}


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: str | None = None
    device: str | None = None
    quantize: str | None = None
    vram: str | None = None
    attention: str | None = None
    profile: Path | None = None
    step_cache: int | None = None
    # Pairs of a name and a file. They are loaded with the model, and a request chooses among them.
    loras: tuple[tuple[str, str], ...] = ()
    controlnet: str | None = None
    # For a single-file checkpoint: the pipeline that has its configs, and any parts that it lacks.
    config: str | None = None

    def __post_init__(self) -> None:
        for name in _CHOICES:
            require_choice(name, getattr(self, name))
        require_range("step_cache", self.step_cache, 1)
        if self.vram not in (None, "auto") and not parse_size(self.vram or ""):
            problem = f" must be auto or a size such as 22GiB, not {shorten(self.vram)}"
            raise RequestError(Field("vram"), problem)
        if self.vram and self.device and not self.device.startswith("cuda"):
            raise RequestError(
                Field("vram"), " needs a CUDA GPU, but ", Field("device"), f" is {self.device}"
            )
        names = [name for name, _ in self.loras]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise RequestError(Field("lora"), f" gives two LoRAs the name {shorten(repeated[0])}")

    @property
    def acceleration(self) -> dict[str, Any]:
        """The keywords of `accelerate` that the user gave."""
        names = ("quantize", "vram", "attention", "profile", "step_cache")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def require_choice(field: str, value: str | None) -> None:
    *others, last = choices = _CHOICES[field]
    if value is not None and value not in choices:
        raise RequestError(Field(field), f" must be {', '.join(others)} or {last}, not {shorten(value)}")
