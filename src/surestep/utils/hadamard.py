"""A rotation that spreads each channel over a group of channels, so that no outlier sets a whole row's scale.

It is a Kronecker power of the 4×4 Hadamard matrix `I − ½`, so it is orthogonal and its own inverse. Unlike
Sylvester's matrix it leaves a constant row constant, and does not gather an activation's mean in one channel.
"""

from functools import cache

import torch
from torch import Tensor

_GROUPS = (256, 64, 16, 4, 1)


def group_size(channels: int) -> int:
    return next(size for size in _GROUPS if channels % size == 0)


def rotate(x: Tensor) -> Tensor:
    """Over the last axis, in a new tensor."""
    size = group_size(x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        return (x.reshape(-1, size) @ _matrix(size, x.dtype, x.device)).view(x.shape)


@cache
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Exact in any dtype. A capture never makes one, since the same call has run before it."""
    with torch.inference_mode(False):
        factor, matrix = torch.eye(4, device="cpu") - 0.5, torch.ones(1, 1, device="cpu")
        while len(matrix) < size:
            matrix = torch.kron(matrix, factor)
        return matrix.to(device, dtype)
