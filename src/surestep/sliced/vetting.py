"""Check the trainer's kernels before their first use, so that a faulty machine loses only speed."""

from functools import cache

import torch

from surestep.ops.backend import give_up_kernels, why_no_kernels
from surestep.ops.selfcheck import FOR_TRAINING, TOLERANCES, check_kernels


def vet_kernels(device: torch.device, dtype: torch.dtype) -> None:
    if dtype in TOLERANCES and not why_no_kernels(device):
        _vet(device, dtype)


@cache
def _vet(device: torch.device, dtype: torch.dtype) -> None:
    with torch.no_grad(), torch.device("cpu"):
        failed = next(
            (check for check in check_kernels(device, (dtype,), FOR_TRAINING) if not check.ok), None
        )
    if failed is not None:
        fault = f"failed with {failed.error}" if failed.error else f"is off by {failed.distance:.1e}"
        give_up_kernels(device, f"the kernel for the {failed.name} {fault}")
