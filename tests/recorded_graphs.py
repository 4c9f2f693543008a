"""A stand-in for a CUDA graph on the CPU, with the same hazards.

It records ATen calls, and a replay repeats them on the same memory with the same scalars, without running any
of the model's Python. So a value that was read in Python stays frozen, and a rebound weight goes stale.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_WAIT_FOR_THE_GPU = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}


class RecordedGraph(TorchDispatchMode):
    being_captured = None

    def __init__(self, device, sibling):
        super().__init__()
        self.launches, self.open_branches = [], []

    @contextmanager
    def capturing(self):
        RecordedGraph.being_captured = self
        try:
            with self:
                yield
        finally:
            RecordedGraph.being_captured = None
        assert not self.open_branches, "a capture must end with all its streams joined"

    def record(self, work):
        """For work that is no ATen call."""
        self.launches.append((work, (), {}, [None]))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls not in (torch.Tensor, torch.nn.Parameter) for cls in types):
            return NotImplemented  # The subclass turns it into calls on plain tensors.
        if func.overloadpacket in _WAIT_FOR_THE_GPU:
            raise RuntimeError(f"{func} waits for the GPU, which a capture forbids")
        addresses = _addresses((args, kwargs or {}))
        result = func(*args, **kwargs or {})
        # Within a subclass's dispatch, `to` and `reshape` arrive whole. They count as views, but may copy.
        is_view = func.is_view and not (isinstance(result, torch.Tensor) and _is_copy(result, args[0]))
        if not (is_view or torch.Tag.inplace_view in func.tags or "empty" in func.__name__):
            self.launches.append((func, *addresses, _listed(_addresses(result))))
        return result

    def wait_for_others(self):
        """Nothing runs in the background."""

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.launches:
            for output, fresh in zip(outputs, _listed(func(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


def _is_copy(result, source):
    return result.untyped_storage().data_ptr() != source.untyped_storage().data_ptr()


def _addresses(value):
    """New tensors over the same memory, which do not follow a later `weight.data = ...`."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, dict):
        return {key: _addresses(item) for key, item in value.items()}
    return type(value)(map(_addresses, value)) if type(value) in (tuple, list) else value


def _listed(result):
    return result if isinstance(result, tuple | list) else [result]
