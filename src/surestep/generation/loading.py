"""Find out what a pipeline is before its weights are fetched, and then load it."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch

from surestep.errors import SurestepError, one_line
from surestep.generation.messages import Message, Notify
from surestep.utils.names import parts_of
from surestep.utils.support import dtype_keyword

_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline")
# The part of the free VRAM that weights may take. The rest is for activations.
_MAX_WEIGHTS_FRACTION = 0.8


def pipeline_class(model: str, from_image: bool) -> Any:
    name = read_index(model).get("_class_name")
    # DDIM samples the same model in a fiftieth of the steps.
    cls = getattr(diffusers, "DDIMPipeline" if name in _UNCONDITIONAL else str(name), None)
    if cls is None:
        raise SurestepError(
            f"{model} is a {name}, which diffusers {diffusers.__version__} does not have; upgrade diffusers"
        )
    if from_image and "image" not in parameters_of(cls):
        return getattr(diffusers, cls.__name__.replace("Pipeline", "Img2ImgPipeline"), cls)
    return cls


def parameters_of(cls: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(cls.__call__).parameters)


def load(cls: Any, model: str, device: torch.device, notify: Notify) -> Any:
    """Placed by diffusers' own means."""
    pipe = load_on_cpu(cls, model, device)
    if fits(pipe, device):
        return pipe.to(device)
    notify(Message("not enough VRAM; enabling model CPU offload"))
    pipe.enable_model_cpu_offload(device=device)
    return pipe


def load_on_cpu(cls: Any, model: str, device: torch.device) -> Any:
    """In the dtypes that suit `device`."""
    dtype = gpu_dtypes(read_index(model)) if device.type == "cuda" else torch.float32
    folder = model if Path(model).exists() else fetch(partial(cls.download, model), f"cannot load {model}")
    try:
        return cls.from_pretrained(folder, variant=_only_variant(model), **dtype_keyword(dtype))
    except (OSError, ValueError) as error:
        raise SurestepError(f"cannot load {model}: {one_line(error)}") from error


def fits(pipe: Any, device: torch.device) -> bool:
    return (
        device.type != "cuda" or _bytes_of(pipe) <= _MAX_WEIGHTS_FRACTION * torch.cuda.mem_get_info(device)[0]
    )


def gpu_dtypes(index: dict[str, Any]) -> Any:
    """Transformers are trained in bf16, and overflow fp16. A part's spec may ask for another dtype."""
    from surestep.models.registry import spec_of_class

    dtypes = {"default": torch.bfloat16 if "transformer" in index else torch.float16}
    for name, entry in index.items():
        match entry:
            case ["diffusers", str(class_name)] if isinstance(
                cls := getattr(diffusers, class_name, None), type
            ):
                if (spec := spec_of_class(cls)) and spec.dtype:
                    dtypes[name] = spec.dtype
    return dtypes if len(dtypes) > 1 else dtypes["default"]


def _bytes_of(pipe: Any) -> int:
    return sum(weight.nbytes for part in parts_of(pipe).values() for weight in part.parameters())


def _only_variant(model: str) -> str | None:
    """Folders are often saved with nothing but their fp16 weights."""
    names = [file.name for file in Path(model).glob("*/*.safetensors")]
    return "fp16" if names and all(".fp16" in name for name in names) else None


def fetch(download: Callable[..., Any], problem: str) -> Any:
    """Use the local cache whatever the Hub's error is. The libraries do so only for some errors."""
    try:
        return download()
    except Exception as error:  # The Hub's errors have no base in common.
        with suppress(Exception):
            return download(local_files_only=True)
        raise SurestepError(f"{problem}; the Hub gave {one_line(error)}") from error


def read_index(model: str) -> dict[str, Any]:
    if Path(model).exists():
        index = Path(model, "model_index.json")
        if not index.is_file():
            raise SurestepError(f"{model} is not a diffusers pipeline; name a folder with a model_index.json")
    else:
        download = partial(huggingface_hub.hf_hub_download, model, "model_index.json")
        index = Path(fetch(download, f"no model {model}: it is not a folder"))
    try:
        return dict(json.loads(index.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        raise SurestepError(f"cannot read {index}: {one_line(error)}") from error
