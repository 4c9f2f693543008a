"""The options that the commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from surestep.generation.messages import Field, RequestError, shorten
from surestep.generation.request import Request, parse_argument, parse_lora, parse_size
from surestep.generation.setup import Setup

DEFAULT_MODEL = "google/ddpm-cifar10-32"


def _setup(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="How the model runs")


def _request(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="What to generate")


Model = Annotated[
    str, typer.Argument(help="A diffusers pipeline's folder or name on the Hub, or a single-file checkpoint.")
]
Dtype = Annotated[str | None, _setup("Default: what suits the model and the device.", "fp16|bf16|fp32")]
Device = Annotated[str | None, _setup("cuda, cuda:N, mps or cpu. Default: a CUDA GPU if there is one.")]
Vram = Annotated[
    str | None, _setup("auto, or a budget such as 22GiB. What does not fit is streamed.", "SIZE")
]
ControlNet = Annotated[str | None, _setup("A ControlNet's folder or name on the Hub.", "MODEL")]
Config = Annotated[
    str | None, _setup("For a single file: the pipeline with its configs and other parts.", "MODEL")
]
Quantize = Annotated[
    str | None, _setup("Store large matrices in 8 bits. It changes the image.", "fp8|int8|auto")
]
Attention = Annotated[str | None, _setup("8bit changes the image.", "exact|8bit")]
Profile = Annotated[Path | None, _setup("A file from `surestep tune`.")]
StepCache = Annotated[
    int | None, _setup("Run a full denoiser step only every Nth step. It changes the image.")
]
NamedLoras = Annotated[
    list[str] | None, _setup("A LoRA that requests may choose. Repeat it for more.", "NAME=FILE")
]

Prompt = Annotated[str | None, _request("What to generate.")]
Seed = Annotated[int, _request("The same seed gives the same image.")]
Prompts = Annotated[list[str] | None, _request("What to generate. Repeat it for more.")]
Seeds = Annotated[list[int] | None, _request("Repeat it for more. Default: 0.")]


def expand(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the options of each function, in place of the parameter that gets its result."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @wraps(command)
        def run(**values: Any) -> None:
            built = {name: groups[name](**{it: values.pop(it) for it in members[name]}) for name in groups}
            command(**values, **built)

        parameters = [
            member.replace(kind=member.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for member in members.get(name, {name: own}).values()
        ]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def exact_setup(
    model: Model = DEFAULT_MODEL,
    dtype: Dtype = None,
    device: Device = None,
    vram: Vram = None,
    controlnet: ControlNet = None,
    config: Config = None,
) -> Setup:
    return Setup(model, dtype, device, vram=vram, controlnet=controlnet, config=config)


def lossy_settings(
    quantize: Quantize = None,
    attention: Attention = None,
    profile: Profile = None,
    step_cache: StepCache = None,
) -> dict[str, Any]:
    """The fields of `Setup` that change the image."""
    return {"quantize": quantize, "attention": attention, "profile": profile, "step_cache": step_cache}


def parse_named_loras(texts: list[str] | None) -> tuple[tuple[str, str], ...]:
    pairs = [text.partition("=") for text in texts or ()]
    for name, equals, source in pairs:
        if not (name and source):
            raise RequestError(Field("lora"), f" must be NAME=FILE, not {shorten(name + equals + source)}")
    return tuple((name, source) for name, _, source in pairs)


def request_settings(
    negative_prompt: Annotated[str | None, _request("What to avoid.")] = None,
    image: Annotated[
        list[Path] | None, _request("An image to start from, edit or animate. Repeat it for more.")
    ] = None,
    mask: Annotated[Path | None, _request("White or transparent where --image is to be repainted.")] = None,
    control_image: Annotated[Path | None, _request("Edges, depth or a pose, for a ControlNet.")] = None,
    strength: Annotated[float | None, _request("How much of --image is redrawn, up to 1.")] = None,
    guidance: Annotated[float | None, _request("How closely to follow the prompt.")] = None,
    steps: Annotated[int | None, _request("Denoising steps.")] = None,
    size: Annotated[str | None, _request("Such as 1024x576.", metavar="WxH")] = None,
    frames: Annotated[int | None, _request("Frames of a video.")] = None,
    fps: Annotated[float | None, _request("Frames per second. Default: the model's own.")] = None,
    count: Annotated[int | None, _request("Images or videos, laid out in a grid.")] = None,
    lora: Annotated[list[str] | None, _request("Repeat it for more.", metavar="FILE[:SCALE]")] = None,
    scheduler: Annotated[str | None, _request("Such as euler, dpmpp-2m-karras or unipc.")] = None,
    flow_shift: Annotated[float | None, _request("The shift of a flow-matching scheduler.")] = None,
    arguments: Annotated[
        list[str] | None,
        _request("Any other argument of the pipeline. Repeat it for more.", "--set", metavar="KEY=VALUE"),
    ] = None,
) -> dict[str, Any]:
    """The fields of `Request` but for the model, the prompt and the seed."""
    return {
        "negative_prompt": negative_prompt,
        "image": image[0] if image else None,
        "more_images": tuple((image or ())[1:]) or None,
        "mask": mask,
        "control_image": control_image,
        "strength": strength,
        "guidance": guidance,
        "steps": steps,
        "size": parse_size(size),
        "frames": frames,
        "fps": fps,
        "count": count,
        "loras": tuple(map(parse_lora, lora or ())) or None,
        "scheduler": scheduler,
        "flow_shift": flow_shift,
        "arguments": dict(map(parse_argument, arguments or ())) or None,
    }


def requests_for(
    model: str, prompts: list[str] | None, seeds: list[int] | None, settings: dict[str, Any]
) -> list[Request]:
    """Every prompt with every seed."""
    texts: list[str | None] = list(dict.fromkeys(prompts or [])) or [None]
    return [
        Request(model, text, seed=seed, **settings) for text in texts for seed in dict.fromkeys(seeds or [0])
    ]
