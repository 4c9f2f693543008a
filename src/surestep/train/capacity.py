"""Refuse settings that are far beyond the machine, before anything tries to allocate for them."""

from typing import NamedTuple

import psutil
import torch

from surestep.errors import SurestepError
from surestep.utils.sizes import format_size

# Estimates err on the high side, so a run that is nearer than this is only warned about.
_MARGIN = 3
_BEYOND_ANY_GPU = 2**38


class Capacity(NamedTuple):
    nbytes: int
    description: str
    can_offload: bool = False

    def require(self, needed: float, what: str) -> None:
        if needed > _MARGIN * self.nbytes:
            raise SurestepError(
                f"{what} would take about {format_size(int(needed))}, far more than {self.description}; "
                "choose less"
            )


def capacity_of(device: torch.device, will_train: bool, vram: int | None = None) -> Capacity:
    if will_train and device.type != "cuda":
        return ram_capacity()
    # A config may be checked on another machine than it is meant for.
    total = torch.cuda.mem_get_info(device)[1] if will_train else _BEYOND_ANY_GPU
    if vram is not None and vram < total:
        return Capacity(vram, f"the {format_size(vram)} of --vram", can_offload=True)
    return Capacity(
        total, f"the GPU's {format_size(total)}" if will_train else "any GPU has", can_offload=True
    )


def ram_capacity() -> Capacity:
    total = psutil.virtual_memory().total
    return Capacity(total, f"this machine's {format_size(total)} of RAM")
