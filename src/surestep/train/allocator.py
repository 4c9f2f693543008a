"""Settings of PyTorch's CUDA allocator. They hold for the whole process, so only commands make them."""

import os
from contextlib import suppress

import torch

from surestep.utils import torch_private

_USERS_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_PROBE_BYTES = 2**25


def cap_vram(device: torch.device, nbytes: int) -> None:
    """The allocator then reserves no more."""
    total = torch.cuda.get_device_properties(device).total_memory
    # PyTorch refuses a device that has no index, but takes None for the current one.
    torch.cuda.set_per_process_memory_fraction(min(1.0, nbytes / total), device.index)


def limit_vram(device: torch.device, nbytes: int) -> None:
    """For offloading, which takes the cap for the GPU's size."""
    cap_vram(device, nbytes)
    avoid_fragmentation(device)


def avoid_fragmentation(device: torch.device) -> None:
    """Offloading frees blocks of gigabytes, and a small tensor in one would keep all of it from reuse."""
    if any(map(os.environ.get, _USERS_SETTINGS)) or torch_private.set_allocator_settings is None:
        return
    if not _try_expandable_segments(device):
        torch_private.set_allocator_settings("expandable_segments:False,max_split_size_mb:512")


def _try_expandable_segments(device: torch.device) -> bool:
    """PyTorch lacks them on Windows, and some drivers refuse them."""
    torch.cuda.empty_cache()
    torch_private.set_allocator_settings("expandable_segments:True")
    with suppress(RuntimeError):
        torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)
        return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    return False
