"""PyTorch's CPU threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def one_cpu_thread(device: torch.device) -> Iterator[None]:
    """For the checks of a GPU's results. They are many small ops, for which waking threads takes longest."""
    count = torch.get_num_threads()
    if device.type == "cpu" or count == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)
