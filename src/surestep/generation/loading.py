"""Choose a pipeline's device and dtypes, and put it there."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import diffusers
import torch

import surestep
from surestep.errors import one_line
from surestep.generation.checkpoints import Checkpoint, Dtypes
from surestep.generation.messages import Field, Message, Notify, RequestError, shorten
from surestep.generation.setup import DTYPES
from surestep.utils.distributed import select_device
from surestep.utils.names import parts_of

# The part of the free VRAM that weights may take. The rest is for activations.
_MAX_WEIGHTS_FRACTION = 0.8


def find_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    if name is None or (name == "cuda" and gpus):
        return select_device()
    present = ["cpu", *gpus, *["mps"] * torch.backends.mps.is_available()]
    if name not in present:
        raise RequestError(Field("device"), f" is {shorten(name)}, but this machine has {', '.join(present)}")
    return torch.device(name)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Each thread has its own current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def why_gpu_is_lost(device: torch.device) -> str | None:
    """After an error such as an illegal access, every call of CUDA fails. Waiting needs no VRAM."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            return one_line(error)
    return None


def choose_dtypes(checkpoint: Checkpoint, device_type: str, asked: str | None = None) -> Dtypes:
    """Transformers are trained in bf16, and overflow fp16. A part's spec may ask for another dtype."""
    if asked == "fp32" or (asked is None and device_type == "cpu"):
        return {"default": torch.float32}
    from surestep.models.registry import spec_of_class

    dtypes = {
        "default": getattr(torch, DTYPES[asked or ("bf16" if "transformer" in checkpoint.index else "fp16")])
    }
    for name, (library, class_name) in checkpoint.parts.items():
        cls = getattr(diffusers, class_name, None) if library == "diffusers" else None
        if isinstance(cls, type) and (spec := spec_of_class(cls)) and spec.dtype:
            dtypes[name] = spec.dtype
        elif class_name == "AutoencoderKLWan":  # Its spec is off on an older diffusers.
            dtypes[name] = torch.float32
    return dtypes


def place_accelerated(pipe: Any, device: torch.device, options: dict[str, Any], notify: Notify) -> None:
    if "vram" not in options:
        if fits(pipe, device):
            pipe.to(device)
        else:
            notify(Message("not enough VRAM for all weights; streaming the rest from host RAM"))
            options = options | {"vram": "auto"}
    surestep.accelerate(pipe, **options)


def place_plain(pipe: Any, device: torch.device, notify: Notify) -> None:
    """By diffusers' own means."""
    if fits(pipe, device):
        pipe.to(device)
    else:
        notify(Message("not enough VRAM; enabling model CPU offload"))
        pipe.enable_model_cpu_offload(device=device)


def fits(pipe: Any, device: torch.device) -> bool:
    return (
        device.type != "cuda" or _bytes_of(pipe) <= _MAX_WEIGHTS_FRACTION * torch.cuda.mem_get_info(device)[0]
    )


def _bytes_of(pipe: Any) -> int:
    return sum(weight.nbytes for part in parts_of(pipe).values() for weight in part.parameters())
