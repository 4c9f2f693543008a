"""Join the processes' shares of a tensor, which need not be equal."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def lengths_of(own: Tensor, dim: int) -> list[int]:
    lengths = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
    lengths[dist.get_rank()] = own.shape[dim]
    dist.all_reduce(lengths)
    return lengths.tolist()


def gather(own: Tensor, lengths: Sequence[int], dim: int = 0) -> Tensor:
    """Those of the first `len(lengths)` processes. By broadcasts: gloo gathers only equal shares."""
    shares = []
    for rank, length in enumerate(lengths):
        shape = list(own.shape)
        shape[dim] = length
        shares.append(own.contiguous() if rank == dist.get_rank() else own.new_empty(shape))
        dist.broadcast(shares[-1], rank)
    return torch.cat(shares, dim)
