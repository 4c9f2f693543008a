"""A model with no rewrites, such as a text encoder, in a CUDA graph."""

import inspect
import os
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surestep.blocks.lora import is_lora
from surestep.errors import one_line
from surestep.models import spec_for
from surestep.models.text_encoders import LanguageModelSpec
from surestep.runtime import quantizing
from surestep.runtime.dispatch import Invocation
from surestep.runtime.executors import graphs, kv_cache
from surestep.runtime.executors.base import Attempt, Executor, Outcome
from surestep.runtime.guards import probe
from surestep.runtime.guards.calls import why_eager_here
from surestep.runtime.guards.opaque import is_from_library, why_altered, why_unsteady
from surestep.runtime.guards.scan import Scan
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils import arguments
from surestep.utils.hooks import has_library_hook
from surestep.utils.signatures import by_name
from surestep.weights.source import Resident, WeightSource


class _GraphScan(Scan):
    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        self.obstacle = "part of it is ignored" if options.ignored else _why_opaque(model)

    def take_snapshot(self, model: nn.Module) -> Snapshot:
        return Snapshot(model, watches_weights=True, processors=_hub_functions(model))


class GraphOnly(Executor[_GraphScan]):
    """Captures at a shape's first call, since transformers picks other kernels within a capture.

    Every call therefore gives the same bits. Whatever stands in the way of a graph is no error.
    """

    def __init__(self, options: Options, stats: Stats, pool: graphs.Pool, source: WeightSource) -> None:
        super().__init__(options, stats)
        self._is_resident = type(source) is Resident
        self._graphs: graphs.Graphs[graphs.Graph] = graphs.Graphs(pool)
        self._failure: str | None = None

    def run(self, model: nn.Module, call: Invocation, attempt: Attempt) -> Outcome:
        """The output is not checked, so it comes without magnitudes."""
        graph_call = self._as_graph_call(model, call, attempt.sample)
        output = graph_call and self._run_graph(model, *graph_call, attempt.sample.device)
        return Outcome(call.run(model) if output is None else output, torch.empty(0))

    def reset(self) -> None:
        self._graphs.reset()
        self._failure = None

    def notes(self, model: nn.Module, scan: _GraphScan) -> Iterator[str]:
        note = f"no rewrite for {type(model).__name__}"
        takes_graphs = spec_for(model).graph_limit is not None
        yield from quantizing.notes(model, self._options, self._stats)
        if obstacle := takes_graphs and self._prepared and (scan.obstacle or self._failure):
            yield f"{note}, and no CUDA graph: {obstacle}"
        elif self._stats.graphs_captured:
            yield f"{note}: it runs in a CUDA graph"
        else:
            yield note if scan.snapshot.quantized else f"left as it was: {note}"

    def _new_scan(self, model: nn.Module) -> _GraphScan:
        return _GraphScan(model, self._options)

    def _as_graph_call(
        self, model: Any, call: Invocation, tokens: Tensor
    ) -> tuple[Hashable, dict[str, Any]] | None:
        if self._options.graphs is False or not graphs.can_capture(tokens.device):
            return None
        spec, is_automatic = spec_for(model), self._options.graphs == "auto"
        if spec.graph_limit is None or (is_automatic and tokens.numel() > spec.graph_limit):
            return None
        # An offloaded model would have to be captured anew for each prompt.
        is_offloaded = has_library_hook(model) or not self._is_resident
        if torch.is_grad_enabled() or is_offloaded or why_eager_here(tokens.device.type):
            return None
        try:
            named = by_name(model, call.args, call.kwargs)
            description = arguments.describe(named)
        except TypeError:  # Such as the KV cache that `generate` passes.
            return None
        if (
            is_automatic
            and isinstance(spec, LanguageModelSpec)
            and not _is_padded(named.get("attention_mask"))
        ):
            return None
        return (description, repr(vars(model.config))), named

    def _run_graph(self, model: nn.Module, key: Hashable, named: dict[str, Any], device: torch.device) -> Any:
        self._graphs.follow_settings()
        graph = self._graphs.get(key)
        output: Any = None if graph is None else graph.replay(named).output
        scan = self.prepare(model, every_weight=True)
        if graph is not None and self._graphs.get(key) is graph:
            return kv_cache.put_together(*output)
        # None makes way for another, or prompts of ever new lengths would each pay for a capture.
        if scan.obstacle or key in self._graphs.refused or len(self._graphs.captured()) >= graphs.MOST_GRAPHS:
            return None
        return self._capture(model, key, named, device)

    def _capture(self, model: nn.Module, key: Hashable, named: dict[str, Any], device: torch.device) -> Any:
        def run(own: dict[str, Any]) -> Any:
            with _NoWaiting():
                return kv_cache.take_apart(type(model).forward(model, **own))

        expected = type(model).forward(model, **named)
        # transformers adds its hooks when it is first asked for hidden states.
        weights = self.prepare(model, every_weight=True).snapshot.buffers()
        try:
            # First, since a cache that we do not know may copy to the GPU, which would break the capture.
            reference = kv_cache.take_apart(expected)
            output = self._graphs.capture(key, run, named, device, weights).replay(named).output
            self._failure = probe.why_different(output, reference)
        except Exception as error:
            self._failure = f"capture failed with {one_line(error)}"
        if self._failure:
            self._graphs.refuse(key)
            return expected
        self._stats.graphs_captured += 1
        self._stats.device = device
        return kv_cache.put_together(*output)


def _is_padded(mask: Any) -> bool:
    """To a fixed length. Padding to a batch's longest prompt leaves one row full."""
    return isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all(1).any()


def _why_opaque(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # Hooks on the model itself run around us. A LoRA reads its strength in Python.
        own_hooks = not name or all(map(is_from_library, hooks))
        if is_lora(module):
            return f"{name} is a LoRA"
        if not _has_library_code(type(module)):
            return f"{name or 'it'} is a {type(module).__name__} with code of its own"
        if reason := why_altered(module, trusts_its_class=True) or why_unsteady(module, not own_hooks):
            return f"{name or 'it'} {reason}"
    if any("forward" in vars(function) for function in _hub_functions(model)):
        return "one of its functions is replaced by a kernel"
    attention = getattr(model.config, "_attn_implementation", None)
    known = getattr(sys.modules["transformers.modeling_utils"], "ALL_ATTENTION_FUNCTIONS", {})
    if attention != "eager" and not (attention == "sdpa" and is_from_library(known.get(attention))):
        return f"its attention is {attention}"
    return None


def _has_library_code(cls: type[nn.Module]) -> bool:
    """transformers and the `kernels` package wrap any class's forward, a user's too, so look within."""
    hub = getattr(sys.modules.get("kernels"), "__path__", None)

    def is_unknown(function: Any) -> bool:
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        return not (is_from_library(function) or (hub and file.startswith(os.path.join(hub[0], ""))))

    return not any(is_unknown(inspect.unwrap(each, stop=is_unknown)) for each in (cls.forward, cls.__call__))


def _hub_functions(model: nn.Module) -> list[Any]:
    """Functions that `kernelize` may replace, such as RoPE. Each is a module, but no child of its layer."""
    return [each for module in model.modules() for each in vars(module).get("_kernel_funcs", {}).values()]


class _NoWaiting(TorchFunctionMode):
    """Raises before anything that waits for the GPU: within a capture that would break the stream."""

    _READS = frozenset(
        {Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.nonzero, torch.nonzero, torch.equal}
        | {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
    )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        uploads = function is torch.tensor and "cuda" in str(kwargs.get("device"))
        if function is torch.tensor and args and type(args[0]) is list and not args[0]:
            return torch.empty(0, **kwargs)  # A KV cache begins this way, with nothing to upload.
        if uploads or (function in self._READS and args[0].is_cuda):
            raise RuntimeError(f"a call of {function.__name__}, which waits for the GPU")
        return function(*args, **kwargs)
