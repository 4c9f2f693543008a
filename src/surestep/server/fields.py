"""The fields of the API's requests, and the `Request` that they stand for."""

import json
import secrets
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from surestep.generation.messages import shorten
from surestep.generation.request import MAX_FRAMES, Request, parse_size
from surestep.server.errors import bad_request
from surestep.server.model import ModelInfo

_MAX_N = 16
_MAX_WARNINGS = 10
# OpenAI's own, which say nothing to a diffusion model.
_IGNORED = {
    "quality",
    "style",
    "background",
    "moderation",
    "user",
    "input_fidelity",
    "safety_identifier",
    "partial_images",
}
# Other servers have these. To ignore one would give another image than the client asked for.
_REFUSED = ("diffusers_kwargs", "extra_params", "enable_teacache", "boundary_ratio", "lora_path")
_PIPELINE_ARGUMENTS = {"true_cfg_scale", "guidance_scale_2", "max_sequence_length"}


def _as_list(value: Any) -> Any:
    """A form has an object as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith(("{", "[")) else {"name": value}
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
    return value if isinstance(value, list) else [value]


class Lora(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: str
    scale: float = 1.0


class Fields(BaseModel):
    """What images and videos share. `Request` checks the ranges."""

    model_config = ConfigDict(allow_inf_nan=False)
    uploads: ClassVar[tuple[str, ...]]

    model: str | None = None
    prompt: str | None = None
    negative_prompt: str | None = None
    size: str | None = None
    width: int | None = None
    height: int | None = None
    seed: int = -1
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    guidance_scale_2: float | None = None
    max_sequence_length: Annotated[int, Field(ge=1, le=4096)] | None = None
    flow_shift: float | None = None
    scheduler: str | None = None
    generator_device: str = "cpu"
    lora: Annotated[list[Lora], BeforeValidator(_as_list)] = []

    def settle(self, info: ModelInfo, defaults: Request) -> list[str]:
        """Fill in the seed and the server's defaults. Returns warnings for the client."""
        warnings = []
        if self.seed == -1:
            self.seed = secrets.randbits(32)
        if self.prompt is not None and "prompt" not in info.inputs:  # OpenAI's clients must send one.
            self.prompt = None
            warnings.append("this model takes no prompt, so it was ignored")
        if self.generator_device != "cpu":
            warnings.append("generator_device was ignored: noise is always drawn on the CPU")
        self.require_loras(info)
        self._settle_size(info, defaults.size)
        self._fill(
            negative_prompt=defaults.negative_prompt,
            num_inference_steps=defaults.steps,
            guidance_scale=defaults.guidance,
            scheduler=defaults.scheduler,
        )
        return warnings

    def require_loras(self, info: ModelInfo) -> None:
        """A `Request` would take any other name as a file."""
        for lora in self.lora:
            if lora.name not in info.loras:
                known = ", ".join(info.loras) or "none"
                raise bad_request(
                    f"there is no LoRA named {shorten(lora.name)}; this server has {known}", "lora"
                )

    def _settle_size(self, info: ModelInfo, default: tuple[int, int] | None) -> None:
        if (self.width is None) != (self.height is None):
            raise bad_request(
                "give both width and height, or size", "width" if self.width is None else "height"
            )
        if self.width is not None:
            self.size = f"{self.width}x{self.height}"
        size = parse_size(None if self.size == "auto" else self.size) or default
        is_only_size = "size" not in info.inputs and size == info.size
        self.size = None if size is None or is_only_size else size_text(size)

    def _fill(self, **values: Any) -> None:
        for name, value in values.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def to_request(self, model: str, **others: Any) -> Request:
        return Request(
            model,
            prompt=self.prompt,
            negative_prompt=self.negative_prompt or None,
            steps=self.num_inference_steps,
            size=parse_size(self.size),
            seed=self.seed,
            guidance=self.guidance_scale,
            flow_shift=self.flow_shift,
            scheduler=self.scheduler,
            loras=tuple((lora.name, lora.scale) for lora in self.lora) or None,
            arguments=self.model_dump(include=_PIPELINE_ARGUMENTS, exclude_none=True) or None,
            **others,
        )


class ImageFields(Fields):
    uploads = ("image", "images", "mask", "control_image")

    n: Annotated[int, Field(ge=1, le=_MAX_N)] = 1
    strength: float | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    stream: bool = False
    # Adds events of a type that OpenAI's clients do not know to a stream.
    progress: bool = False

    def to_request(self, model: str, **others: Any) -> Request:
        return super().to_request(model, count=self.n, strength=self.strength, **others)


class VideoFields(Fields):
    uploads = ("input_reference",)

    seconds: Annotated[float, Field(gt=0, le=MAX_FRAMES)] | None = None
    num_frames: int | None = None
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None

    def settle(self, info: ModelInfo, defaults: Request) -> list[str]:
        self._fill(fps=defaults.fps)
        if self.seconds is not None:
            self._fill(num_frames=info.frames_for(self.seconds, self.fps or info.fps or 1))
        self._fill(num_frames=defaults.frames)
        return super().settle(info, defaults)

    def to_request(self, model: str, **others: Any) -> Request:
        return super().to_request(model, frames=self.num_frames, fps=self.fps, **others)


SomeFields = TypeVar("SomeFields", bound=Fields)


def parse(cls: type[SomeFields], body: dict[str, Any]) -> tuple[SomeFields, list[str]]:
    """Also returns warnings. Unknown fields are no error, since OpenAI keeps adding some."""
    given = {name: value for name, value in body.items() if value is not None}
    for name in _REFUSED:
        if given.get(name) not in (None, False, "false", {}):
            raise bad_request(f"this server does not take {name}", name)
    for name in {*ImageFields.uploads, *VideoFields.uploads} - {*cls.uploads}:
        if name in given:
            raise bad_request(f"this route does not take {name}; send the image as {cls.uploads[0]}", name)
    try:
        fields = cls.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise bad_request(
                "lora takes only the name that it has on the server, and a scale", name
            ) from error
        value = "a file" if isinstance(given[name], bytes) else shorten(given[name])
        raise bad_request(f"{name} cannot be {value}: {problem['msg']}", name) from error
    unknown = sorted(given.keys() - {*cls.model_fields, *cls.uploads, *_IGNORED, *_REFUSED})
    return fields, [f"the unknown field {shorten(name)} was ignored" for name in unknown[:_MAX_WARNINGS]]


def size_text(size: tuple[int, int]) -> str:
    return "{}x{}".format(*size)
