"""Where a model's weights come from during a call. Rewrites read them in no other way."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor, nn

from surestep.ops import Quantized
from surestep.weights.channels_last import as_stored
from surestep.weights.host import OffloadedWeight
from surestep.weights.tensor import QuantizedWeight


class WeightSource(Protocol):
    def acquire(self, block: nn.Module) -> AbstractContextManager[Any]:
        """Within it, all of the block's weights are ready to read, by a rewrite or by diffusers' code.

        It nests: the model comes first, then each of its scan's `taken` blocks as that runs. Any other layer
        is covered only by the modules around it.
        """

    def get(self, layer: nn.Module, name: str) -> Tensor | Quantized | None:
        """A quantized convolution's weight has a row for each filter, with the channels last."""

    def graph_key(self) -> Hashable | None:
        """A CUDA graph is valid while this stays the same. None forbids capture."""

    def is_streaming(self) -> bool:
        """Whether blocks are copied in during a call. A graph then needs the next two methods."""

    def ready_for_graph(self) -> None:
        """Before each capture and each replay."""

    def capturing(self) -> AbstractContextManager[Any]:
        """Around the call, within a capture."""

    def make_room(self) -> bool:
        """After an OOM: free what VRAM the present call can do without. False if there is none."""


class Resident:
    """The weights that the layers hold themselves."""

    def acquire(self, block: nn.Module) -> AbstractContextManager[Any]:
        return _READY

    def get(self, layer: nn.Module, name: str) -> Tensor | Quantized | None:
        # Not as an attribute: without a graph the host is the bottleneck, and `Module.__getattr__` is slow.
        value: Any = layer._parameters.get(name)
        if value is None:
            return vars(layer).get(name, layer._buffers.get(name))
        if type(value) is nn.Parameter:
            return value
        if type(value) is QuantizedWeight:
            return value.stored.quantized
        return value.stored.exact() if type(value) is OffloadedWeight else as_stored(value)

    def graph_key(self) -> Hashable | None:
        return ()

    def is_streaming(self) -> bool:
        return False

    def ready_for_graph(self) -> None:
        pass

    def capturing(self) -> AbstractContextManager[Any]:
        return _READY

    def make_room(self) -> bool:
        return False


_READY = nullcontext()
