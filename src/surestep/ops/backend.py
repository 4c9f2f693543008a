"""Whether a tensor's work goes to our Triton kernels or to PyTorch."""

import importlib
import os
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surestep.errors import SurestepError
from surestep.utils import torch_private
from surestep.utils.context import set_to
from surestep.utils.versions import release_of

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32)
_OLDEST_TRITON, _NEWEST_GLUON = (3, 6), (3, 9)
# Benchmarks and tests turn it off, to run on Hopper what other GPUs run.
uses_tma = True


_pinned: ContextVar[str | None] = ContextVar("surestep_backend", default=None)
_small: ContextVar[bool] = ContextVar("surestep_small_images", default=False)
are_images_small = _small.get
_tf32_in_fp16: ContextVar[bool] = ContextVar("surestep_tf32_in_fp16", default=False)
is_tf32_in_fp16 = _tf32_in_fp16.get


def forced_backend() -> str:
    choice = _pinned.get()
    if choice is None:
        choice = os.environ.get("SURESTEP_KERNELS", "")
        if choice not in ("", "triton", "torch"):
            raise SurestepError(f"SURESTEP_KERNELS must be triton or torch, not {choice!r}")
    return choice


def pinned_backend(choice: str | None = None) -> AbstractContextManager[None]:
    """Read the environment once for a whole call of a model, and not for each of its operations."""
    return set_to(_pinned, choice or forced_backend())


@contextmanager
def small_images(are_small: bool) -> Iterator[None]:
    """Choose kernels for a model that was made for tiny images. They are right at any size."""
    with set_to(_small, are_small):
        yield


@contextmanager
def tf32_in_fp16(is_on: bool) -> Iterator[None]:
    """Let fp32 work take fp16 operands, as `fp16_conv` does. It holds for a whole call of a model."""
    with set_to(_tf32_in_fp16, is_on):
        yield


def why_no_kernels(device: torch.device) -> str | None:
    """The reason that `device` takes the PyTorch references, if it does."""
    return _why_no_kernels(device, forced_backend())


def has_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether our kernels can serve these tensors."""
    dtype, index = x.dtype, x.get_device()
    if dtype not in DTYPES or _why_no_kernels(x.device, forced_backend()) or not x.numel():
        return False
    for other in others:
        if other is not None and (other.dtype is not dtype or other.get_device() != index):
            return False
    return True


def rehearsal(device: torch.device) -> AbstractContextManager[Sized]:
    """See `kernels.compiling.rehearsal`. Where nothing is compiled, nothing is skipped."""
    if device.type != "cuda" or why_no_kernels(device):
        return nullcontext([])
    return kernels().compiling.rehearsal(device)


def own_matmuls(*tensors: Tensor) -> bool:
    """Whether our matmuls may serve these tensors. Without TMA they must also win their race."""
    x = tensors[0]
    if x.dtype not in HALVES:
        return False
    if x.dtype == torch.float16 and torch_private.allows_fp16_accumulation():
        return False
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


def has_tma(device: torch.device) -> bool:
    """Triton's interpreter has it too."""
    return uses_tma and (device.type != "cuda" or is_hopper(device))


@cache
def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    )


@cache
def has_gluon(device: torch.device) -> bool:
    """Gluon is experimental, so a Triton that is newer than those we have compiled with goes without."""
    return is_hopper(device) and release_of(importlib.import_module("triton").__version__) <= _NEWEST_GLUON


@cache
def outruns_host(device: torch.device) -> bool:
    """Whether it can run a large transformer's step about as fast as Python launches it: H100 to B200."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)


def shape_error(op: str, name: str, tensor: Tensor, *expected: tuple[int, ...]) -> ValueError:
    """Ops check shapes because kernels do not, and a stray access kills the process's CUDA context."""
    allowed = " or ".join(str(list(shape)) for shape in dict.fromkeys(expected))
    return ValueError(f"{op} needs {name} of shape {allowed}, got {list(tensor.shape)}")


@cache
def kernels() -> Any:
    """The package `surestep.kernels`, which imports only beside Triton."""
    return importlib.import_module("surestep.kernels")


@cache
def _why_no_kernels(device: torch.device, forced: str) -> str | None:
    if forced == "torch":
        return "SURESTEP_KERNELS=torch is set"
    interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    reason = (None if interpreted else _unfit_device(device)) or _unfit_triton()
    if reason and forced:
        raise SurestepError(f"SURESTEP_KERNELS=triton is set, but {reason}")
    return reason


def _unfit_device(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the {device.type} device is not an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere"
    return None


def _unfit_triton() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return "Triton is not installed"
    if release_of(version) < _OLDEST_TRITON:
        return f"Triton {version} is older than {'.'.join(map(str, _OLDEST_TRITON))}"
    return None
