"""Count the bytes of the tensors that are alive. With fake tensors, that works for any size on a CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Of those made while it is on, on `device` if that is given."""

    def __init__(self, device=None):
        super().__init__()
        self._sizes, self._device = {}, device
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.is_view or function is torch.ops.prim.device.default:  # Most calls, and none allocates.
            return result
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            is_new = id(storage) not in self._sizes and id(storage) not in given
            if is_new and self._device in (None, storage.device):
                self._sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _forget(self, key):
        self.now -= self._sizes.pop(key)


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
