"""What to do when the GPU runs out of memory: redo the call in ever smaller slices."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from surestep.runtime.executors.base import Outcome
from surestep.utils import arguments

# A slice repeats the work at its edges, so the smaller sizes are much slower.
SLICE_ELEMENTS = (2**27, 2**25, 2**23)


def run_in_slices(run: Callable[[int], Outcome], device: torch.device) -> Outcome:
    """If the smallest slices do not fit either, PyTorch's error stands."""
    *larger, smallest = SLICE_ELEMENTS
    for elements in larger:
        with suppress(torch.OutOfMemoryError):
            return _run_alone(run, elements, device)
    return _run_alone(run, smallest, device)


def _run_alone(run: Callable[[int], Outcome], elements: int, device: torch.device) -> Outcome:
    if device.type != "cuda":
        return run(elements)
    stranded = _stranded_bytes(device)
    outcome = tuple(run(elements))
    # The output may lie within one of the call's largest blocks, which could then not serve the next call.
    if _stranded_bytes(device) - stranded > sum(tensor.nbytes for tensor in arguments.tensors_in(outcome)):
        outcome = arguments.map_tensors(Tensor.cpu, outcome)
        torch.cuda.empty_cache()
        outcome = arguments.map_tensors(lambda tensor: tensor.to(device), outcome)
    return Outcome(*outcome)


def _stranded_bytes(device: torch.device) -> int:
    """Empties the allocator's cache, and counts the unused memory that it could not hand back."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
