"""Weights laid end to end in one buffer, so that one matmul serves several layers.

Each weight keeps a storage of its own over its part. With plain views, code that saves a model takes the
weights for tied ones and drops all but the first.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.ops import Quantized
from surestep.weights import tensor

# By the storage of the first weight, so that a matrix is let go together with the weights that lie in it.
_matrices: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()


def pack(weights: Sequence[Tensor]) -> None:
    matrix = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, split(matrix, len(weights)), strict=True):
        weight.data = part


def split(matrix: Tensor, count: int) -> list[Tensor]:
    """Equal parts of its rows, which `packed` recognizes."""
    shape, step = (len(matrix) // count, matrix.shape[1]), matrix.nbytes // count
    parts = [part_of(matrix, index * step, shape, matrix.dtype) for index in range(count)]
    _matrices[parts[0].untyped_storage()] = matrix
    return parts


def part_of(buffer: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A contiguous tensor at byte `start` of `buffer`, with a storage of its own."""
    start += int(buffer.storage_offset()) * buffer.itemsize
    storage = buffer.untyped_storage()[start : start + math.prod(shape) * dtype.itemsize]
    return buffer.new_empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]


def packed(weights: Sequence[Any]) -> Any:
    """The weights as one matrix, if they lie end to end. Copying or moving a model unpacks them."""
    if Quantized in map(type, weights):
        return tensor.joined(weights) if set(map(type, weights)) == {Quantized} else None
    matrix = _matrices.get(weights[0].untyped_storage())
    if matrix is None:
        return None
    address, (rows, depth) = matrix.data_ptr(), matrix.shape
    shape, step = (rows // len(weights), depth), matrix.nbytes // len(weights)
    for weight in weights:
        if weight.data_ptr() != address or weight.shape != shape or not weight.is_contiguous():
            return None
        address += step
    return matrix


def unpack(weights: Sequence[Tensor]) -> None:
    if packed(weights) is not None:
        for weight in weights:
            weight.data = weight.data.clone()
