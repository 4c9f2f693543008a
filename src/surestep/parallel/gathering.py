"""Gather the shards of a tensor, which may differ in length."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def lengths_of(local: Tensor, dim: int) -> list[int]:
    lengths = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
    lengths[dist.get_rank()] = local.shape[dim]
    dist.all_reduce(lengths)
    return lengths.tolist()


def gather(local: Tensor, lengths: Sequence[int], dim: int = 0) -> Tensor:
    """From the first `len(lengths)` ranks. It broadcasts, since gloo gathers only equal shards."""
    shards = []
    for rank, length in enumerate(lengths):
        shape = list(local.shape)
        shape[dim] = length
        shards.append(local.contiguous() if rank == dist.get_rank() else local.new_empty(shape))
        dist.broadcast(shards[-1], rank)
    return torch.cat(shards, dim)
