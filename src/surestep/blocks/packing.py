"""Weights laid end to end in one buffer, so that one matrix product serves several layers.

Each weight keeps a storage of its own over its part. With plain views, code that saves a model takes the
weights for tied ones and drops all but the first.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

# By address. A buffer lives as long as any weight that lies in it.
_buffers: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def pack(weights: Sequence[Tensor]) -> None:
    buffer = torch.cat([weight.detach() for weight in weights]).untyped_storage()
    _buffers[buffer.data_ptr()] = buffer
    start = 0
    for weight in weights:
        weight.data = weight.new_empty(0).set_(buffer[start : start + weight.nbytes], 0, weight.shape)
        start += weight.nbytes


def packed(weights: Sequence[Tensor]) -> Tensor | None:
    """The weights as one matrix, if they lie end to end. Copying or moving a model unpacks them."""
    first = weights[0]
    address = first.data_ptr()
    buffer = _buffers.get(address)
    if buffer is None or buffer.nbytes() != first.nbytes * len(weights):
        return None
    for weight in weights:
        if weight.data_ptr() != address or weight.shape != first.shape or not weight.is_contiguous():
            return None
        address += first.nbytes
    return first.new_empty(0).set_(buffer, 0, (len(first) * len(weights), first.shape[1]))


def unpack(weights: Sequence[Tensor]) -> None:
    if packed(weights) is not None:
        for weight in weights:
            weight.data = weight.data.clone()
