"""CUDA graphs of compiled blocks, for a model whose kernels take longer to launch than to run.

They replay below torch.compile's guards, where a block is a pure function of its tensors. So a graph is valid
for as long as the weights keep their addresses, and whatever else changes leads to another compiled function.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from surestep.errors import one_line
from surestep.runtime.executors import graphs
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils import arguments, torch_private
from surestep.utils.context import set_to

# Of a block's inputs, which a replay copies. Sana at 1024² is within it, and PixArt is not.
_MOST_ELEMENTS = 2**23
# For one size. Only weights that keep moving can reach it.
_MOST_RECORDINGS = 256
_PURE_PACKAGES = ("torch", "operator", "_operator", "builtins", "math")
_CompiledGraph = Callable[..., Sequence[Any]]

_current: ContextVar["BlockGraphs | None"] = ContextVar("surestep_block_graphs", default=None)


class _UnfitError(Exception):
    """A replay would not do all that the block does."""


def backend(traced: torch.fx.GraphModule, inputs: list[Any]) -> _CompiledGraph:
    """For torch.compile: Inductor's code, which runs from a graph within `replaying`."""
    device = _only_device(traced)
    compiled = torch_private.inductor(traced, inputs)
    if device is None or not graphs.can_capture(device):
        return compiled

    def run(*args: Any) -> Sequence[Any]:
        own = _current.get()
        return compiled(*args) if own is None else own.run(compiled, args, device)

    return run


def replaying(own: "BlockGraphs | None") -> AbstractContextManager[None]:
    return set_to(_current, own)


def _only_device(traced: torch.fx.GraphModule) -> torch.device | None:
    """None if part of the work is the host's, or a custom op's, since a replay would skip that part."""
    devices: set[torch.device] = set()
    for node in traced.graph.nodes:
        path = str(getattr(node.target, "__module__", None)).split(".")
        is_pure = path[0] in _PURE_PACKAGES and not {"ops", "_ops"} & set(path)
        if node.op == "call_module" or (node.op == "call_function" and not is_pure):
            return None
        devices.update(tensor.device for tensor in arguments.tensors_in(node.meta.get("example_value")))
    return devices.pop() if len(devices) == 1 else None


class _Recordings:
    """Of one compiled function at one size, by the addresses of its weights. They share all their buffers."""

    def __init__(self, device: torch.device, inputs: list[Tensor], outputs: Sequence[Tensor]) -> None:
        self.device = device
        self.recording: Any = None
        self.by_weights: dict[tuple[int, ...], graphs.Recording] = {}
        self.watchers: list[weakref.ref[Any]] = []
        with torch.inference_mode(False):
            self._inputs, self._outputs = ([each.clone() for each in own] for own in (inputs, outputs))
        for own, given in zip((*self._inputs, *self._outputs), (*inputs, *outputs), strict=True):
            if own.stride() != given.stride():
                raise _UnfitError("a block takes or returns a view with gaps")

    def capture(self, compiled: _CompiledGraph, args: Sequence[Any], sibling: Any) -> graphs.Recording:
        recording, inputs = graphs.FACTORIES[self.device.type](self.device, sibling), iter(self._inputs)
        writes = [each._version for each in self._inputs]
        with torch.inference_mode(False), torch.no_grad(), recording.capturing():
            outputs = compiled(*(next(inputs) if type(arg) is Tensor else arg for arg in args))
            for own, output in zip(self._outputs, outputs, strict=True):
                own.copy_(output)
        if writes != [each._version for each in self._inputs]:
            raise _UnfitError("a block writes into its arguments")
        self.recording = self.recording or recording
        return recording

    def replay(self, recording: graphs.Recording, inputs: list[Tensor]) -> list[Tensor]:
        recording.wait_for_others()
        torch_private.foreach_copy(self._inputs, inputs)
        recording.replay()
        return [output.clone() for output in self._outputs]


class BlockGraphs:
    """Those of one model."""

    def __init__(self, options: Options, stats: Stats, pool: graphs.Pool) -> None:
        self._options, self._stats, self._pool = options, stats, pool
        self.graphs: graphs.Graphs[_Recordings] = graphs.Graphs(pool)
        self.why_refused: str | None = None

    def run(self, compiled: _CompiledGraph, args: Sequence[Any], device: torch.device) -> Sequence[Any]:
        inputs = [arg for arg in args if type(arg) is Tensor]
        weights = [arg for arg in args if type(arg) is nn.Parameter]
        sizes = [arg for arg in args if type(arg) is int]
        is_large = self._options.graphs == "auto" and sum(map(Tensor.numel, inputs)) > _MOST_ELEMENTS
        key = compiled, *sizes, *map(Tensor.size, inputs), *map(Tensor.stride, inputs)
        is_known = bool(inputs) and len(inputs) + len(weights) + len(sizes) == len(args)
        if is_large or not is_known or key in self.graphs.refused:
            return compiled(*args)
        addresses = tuple(map(Tensor.data_ptr, weights))
        with graphs.one_at_a_time:
            own = self.graphs.get(key)
            if own is not None and addresses in own.by_weights:
                return own.replay(own.by_weights[addresses], inputs)
        outputs = compiled(*args)
        if not self.graphs.is_warm((key, addresses)):
            self.graphs.note_run((key, addresses))
            return outputs
        try:
            _require_new_tensors(outputs, (*inputs, *weights))
            if own is None:
                self.graphs.make_room()
                own = _Recordings(device, inputs, outputs)
            if len(own.by_weights) == _MOST_RECORDINGS:
                raise _UnfitError("its weights keep moving")
            with graphs.one_at_a_time:
                sibling = self._pool.any_graph_on(device)
                own.by_weights[addresses] = own.capture(compiled, args, sibling and sibling.recording)
                own.watchers += self.graphs.watch(weights)
                self.graphs.keep(key, own)
        except Exception as error:
            self.graphs.refuse(key)
            is_ours = isinstance(error, _UnfitError)
            self.why_refused = str(error) if is_ours else f"capture failed with {one_line(error)}"
        else:
            self._stats.graphs_captured += 1
        return outputs


def _require_new_tensors(outputs: Sequence[Any], given: Sequence[Tensor]) -> None:
    """A replay returns copies, so a later write to one would no longer reach what it shares memory with."""
    storages = {each.untyped_storage().data_ptr() for each in given}
    for output in outputs:
        if type(output) is not Tensor or output.untyped_storage().data_ptr() in storages:
            raise _UnfitError("a block returns something other than new tensors")
        storages.add(output.untyped_storage().data_ptr())
