"""Find out what a pipeline is before its weights are fetched, and then load it."""

import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch

from surestep.errors import SurestepError, one_line
from surestep.utils.distributed import take_gpu
from surestep.utils.names import parts_of

_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline")
# Of the GPU's free memory. The rest is for activations.
_WEIGHTS_SHARE = 0.8


def pipeline_class(model: str, from_image: bool) -> Any:
    name = _read_index(model).get("_class_name")
    # DDIM samples the same model in a fiftieth of the steps.
    kind = getattr(diffusers, "DDIMPipeline" if name in _UNCONDITIONAL else str(name), None)
    if kind is None:
        raise SurestepError(f"{model} is a {name}, which diffusers {diffusers.__version__} does not have")
    if from_image and "image" not in parameters_of(kind):
        return getattr(diffusers, kind.__name__.replace("Pipeline", "Img2ImgPipeline"), kind)
    return kind


def parameters_of(kind: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(kind.__call__).parameters)


def own_device() -> torch.device:
    """Under torchrun each process takes the GPU of its number."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return take_gpu(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def load(kind: Any, model: str, device: torch.device) -> Any:
    dtype = _gpu_dtypes(_read_index(model)) if device.type == "cuda" else torch.float32
    folder = model if Path(model).exists() else _fetch(partial(kind.download, model), f"cannot load {model}")
    try:
        pipe = kind.from_pretrained(folder, dtype=dtype, variant=_only_variant(model))
    except (OSError, ValueError) as error:
        raise SurestepError(f"cannot load {model}: {one_line(error)}") from error
    if device.type == "cuda" and _bytes_of(pipe) > _WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]:
        print("surestep: the GPU is too small for all parts at once, so they take turns", file=sys.stderr)
        pipe.enable_model_cpu_offload(device=device)
        return pipe
    return pipe.to(device)


def _gpu_dtypes(index: dict[str, Any]) -> Any:
    """Transformers are trained in bf16, and overflow fp16. Wan's makers run its VAE in fp32."""
    if "transformer" not in index:
        return torch.float16
    if "AutoencoderKLWan" in index.get("vae", ()):
        return {"default": torch.bfloat16, "vae": torch.float32}
    return torch.bfloat16


def _bytes_of(pipe: Any) -> int:
    return sum(weight.nbytes for part in parts_of(pipe).values() for weight in part.parameters())


def _only_variant(model: str) -> str | None:
    """Folders are often saved with nothing but their fp16 weights."""
    names = [file.name for file in Path(model).glob("*/*.safetensors")]
    return "fp16" if names and all(".fp16" in name for name in names) else None


def _fetch(download: Callable[..., Any], problem: str) -> Any:
    """A copy on the disk serves however the Hub fails. The libraries turn to it only after some failures."""
    try:
        return download()
    except Exception as error:  # The Hub's errors have no base in common.
        with suppress(Exception):
            return download(local_files_only=True)
        raise SurestepError(f"{problem}; the Hub gave {one_line(error)}") from error


def _read_index(model: str) -> dict[str, Any]:
    if Path(model).exists():
        index = Path(model, "model_index.json")
        if not index.is_file():
            raise SurestepError(f"{model} is no diffusers pipeline: that is a folder with a model_index.json")
    else:
        download = partial(huggingface_hub.hf_hub_download, model, "model_index.json")
        index = Path(_fetch(download, f"no model {model}: it is not a folder"))
    try:
        return dict(json.loads(index.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        raise SurestepError(f"cannot read {index}: {one_line(error)}") from error
