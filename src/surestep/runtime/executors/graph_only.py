"""CLIP's and T5's text encoders in a CUDA graph: a prompt is so short that their launches take the time."""

import sys
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surestep.blocks.lora import is_lora
from surestep.errors import one_line
from surestep.runtime import conventions
from surestep.runtime.executors import graphs
from surestep.runtime.guards import probe
from surestep.runtime.guards.opaque import has_library_hook, is_from_library, why_opaque
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.stats import Options, Stats
from surestep.utils import arguments
from surestep.utils.signatures import by_name

_CLASSES = {"CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel", "UMT5EncoderModel"}
_MOST_TOKENS = 1024


def is_text_encoder(model: nn.Module) -> bool:
    return type(model).__name__ in _CLASSES and type(model).__module__.startswith("transformers.")


class TextEngine:
    """Captures at a shape's first call, since transformers picks other kernels within a capture.

    Every call therefore gives the same bits. Whatever stands in the way of a graph is no error.
    """

    def __init__(self, options: Options) -> None:
        self.stats = Stats()
        self._lock = threading.RLock()
        self.configure(options, graphs.Pool())

    def configure(self, options: Options, pool: graphs.Pool) -> None:
        with self._lock:
            self.options, self._graphs = options, graphs.Graphs(pool)
            self.obstacle: str | None = None
            self._snapshot: Snapshot | None = None
            self._is_opaque = False

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (call := self._as_graph_call(model, args, kwargs)) is not None:
            with self._lock:
                if (output := self._run(model, *call)) is not None:
                    return output
        return type(model).forward(model, *args, **kwargs)

    def _as_graph_call(self, model: Any, args: Any, kwargs: Any) -> tuple[Hashable, dict[str, Any]] | None:
        tokens = args[0] if args else kwargs.get("input_ids")
        if self.options.graphs is False or not (isinstance(tokens, Tensor) and tokens.is_cuda):
            return None
        if self.options.graphs == "auto" and tokens.numel() > _MOST_TOKENS:
            return None
        # An offloaded model would have to be captured anew for each prompt.
        if torch.is_grad_enabled() or has_library_hook(model) or conventions.why_eager_here("cuda"):
            return None
        try:
            named = by_name(model, args, kwargs)
            return (arguments.describe(named), repr(vars(model.config))), named
        except TypeError:
            return None

    def _run(self, model: nn.Module, key: Hashable, named: dict[str, Any]) -> Any:
        self._graphs.follow_settings()
        graph = self._graphs.get(key)
        output = None if graph is None else graph.replay(named)[0]
        if self._snapshot is None or not self._snapshot.holds(model, every_weight=True):
            self._scan(model)
        if graph is not None and self._graphs.get(key) is graph:
            return output
        # None makes way for another, or prompts of ever new lengths would each pay for a capture.
        if self._is_opaque or key in self._graphs.refused or len(self._graphs.held()) >= graphs.MOST_GRAPHS:
            return None
        return self._capture(model, key, named)

    def _scan(self, model: nn.Module) -> None:
        old, self._snapshot = self._snapshot, Snapshot(model, watches_weights=True, processors=[])
        if old is None or not old.equals(self._snapshot):
            self._graphs.reset()
        self.obstacle = "part of it is ignored" if self.options.ignored else _why_opaque(model)
        self._is_opaque = self.obstacle is not None

    def _capture(self, model: nn.Module, key: Hashable, named: dict[str, Any]) -> Any:
        def run(own: dict[str, Any]) -> Any:
            with _NoWaiting():
                return type(model).forward(model, **own)

        expected = type(model).forward(model, **named)
        self._scan(model)  # transformers adds its hooks when it is first asked for hidden states.
        assert self._snapshot is not None
        try:
            graph = self._graphs.capture(key, run, named, named["input_ids"].device, self._snapshot.tensors)
            output = graph.replay(named)[0]
            self.obstacle = probe.why_different(output, expected)
        except Exception as error:
            self.obstacle = f"capture failed with {one_line(error)}"
        if self.obstacle:
            self._graphs.refuse(key)
            return expected
        self.stats.graphs_captured += 1
        self.stats.device = graph.device
        return output


def _why_opaque(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # Hooks on the model itself run around us. A LoRA reads its strength in Python.
        own_hooks = not name or all(map(is_from_library, hooks))
        reason = "is a LoRA" if is_lora(module) else why_opaque(module, heeds_hooks=not own_hooks)
        if reason:
            return f"{name or 'it'} {reason}"
    attention = getattr(model.config, "_attn_implementation", None)
    known = getattr(sys.modules["transformers.modeling_utils"], "ALL_ATTENTION_FUNCTIONS", {})
    if attention != "eager" and not (attention == "sdpa" and is_from_library(known.get(attention))):
        return f"its attention is {attention}"
    return None


class _NoWaiting(TorchFunctionMode):
    """Raises before anything that waits for the GPU: within a capture that would break the stream."""

    _READS = frozenset(
        {Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.nonzero, torch.nonzero, torch.equal}
        | {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
    )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        uploads = function is torch.tensor and "cuda" in str(kwargs.get("device"))
        if uploads or (function in self._READS and args[0].is_cuda):
            raise RuntimeError(f"a call of {function.__name__}, which waits for the GPU")
        return function(*args, **kwargs)
