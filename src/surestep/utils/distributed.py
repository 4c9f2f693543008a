"""Which GPU a process takes when a launcher such as torchrun has started several."""

import os
from collections.abc import Sequence

import torch

from surestep.errors import SurestepError


def take_gpu(on_this_node: int, listed: Sequence[int] = ()) -> torch.device:
    """Make it the current one. It is among `listed` if enough of those exist for every process."""
    gpus = torch.cuda.device_count()
    if on_this_node > gpus:
        raise SurestepError(
            f"{on_this_node} processes were started on {gpus} GPUs; use --nproc_per_node={gpus}"
        )
    present = [gpu for gpu in listed if 0 <= gpu < gpus]
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", present[local_rank] if len(present) >= on_this_node else local_rank)
    torch.cuda.set_device(device)
    return device
