"""One accelerated model: its calls from the choice of path to the check of the output."""

import threading
import warnings
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from surestep.blocks import is_block, rewrite_for
from surestep.blocks.call import Call
from surestep.blocks.signatures import by_name
from surestep.errors import NonFiniteError, SurestepError, one_line
from surestep.ops.backend import pinned_backend, why_no_kernels
from surestep.runtime import arguments, conventions, graphs, probe
from surestep.runtime.dispatch import Running, run_block, running
from surestep.runtime.scales import Scales
from surestep.runtime.survey import IGNORED, Survey

_NEEDS_GRADIENTS = "needs gradients"


@dataclass(frozen=True)
class Options:
    # Names of modules within the model.
    ignored: tuple[str, ...] = ()
    graphs: bool | Literal["auto"] = "auto"
    strict: bool = False


class Engine:
    """Is handed its model in each call: holding it would keep it alive until the garbage collector runs."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.fast_calls = self.plain_calls = self.graphs_captured = 0
        # Reasons by the module's name, which is empty for the model itself.
        self.fallbacks: dict[tuple[str, str], None] = {}
        self.declined: set[str] = set()
        self.device: torch.device | None = None
        self._lock = threading.RLock()
        self._survey: Survey | None = None
        self._scales: Scales | None = None
        self._graphs = graphs.Graphs()

    def configure(self, options: Options) -> None:
        with self._lock:
            self.options = options
            self.fallbacks.clear()
            self._survey = self._scales = None
            self._graphs.reset()

    def survey(self, model: nn.Module, for_graph: bool = False) -> Survey:
        """The model as it is now. Graphs of any other state are dropped."""
        with self._lock:
            old = self._survey
            if old is not None and old.snapshot.holds(model, every_weight=for_graph):
                return old
            on_card = self.device is not None and self.device.type == "cuda"
            self._survey = new = Survey(model, self.options.ignored, arranges=on_card)
            if old is None or not old.snapshot.equals(new.snapshot):
                self._graphs.reset()
                self._scales = None
                self.declined.clear()
                self.fallbacks = {(name, reason): None for name, reason in self.fallbacks if not name}
            return new

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = arguments.tensors_in((args, kwargs))
        if reason := self._why_plain(model, inputs):
            self._fall_back("", reason, is_failure=reason != _NEEDS_GRADIENTS)
            return self._run_plain(model, args, kwargs)
        with self._lock, torch.no_grad(), pinned_backend():
            try:
                with conventions.lora_scale_applied(model, kwargs) as unscaled:
                    output, magnitudes = self._run_fast(model, args, unscaled, inputs[0])
                if arguments.are_finite(magnitudes):
                    self.fast_calls += 1
                    return output
                failure = None
            except (SurestepError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if self.options.strict:
                    raise
                failure = one_line(error)
            return self._rerun_plain(model, args, kwargs, failure)

    def _why_plain(self, model: nn.Module, inputs: list[Tensor]) -> str | None:
        if not inputs or not inputs[0].is_floating_point() or inputs[0].is_meta:
            return "was not given a tensor of numbers first"
        if torch.is_grad_enabled():
            if any(tensor.requires_grad for tensor in (*inputs, *model.parameters())):
                return _NEEDS_GRADIENTS
            if not self.survey(model).is_trusted:  # A hook may bring in a tensor that is being trained.
                return _NEEDS_GRADIENTS
        device = inputs[0].device
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            return "runs under autocast"
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return "runs under a hook on all modules"
        if torch.jit.is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return "is being traced or captured"
        return None

    def _run_plain(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.plain_calls += 1
        with running(None):
            return type(model).forward(model, *args, **kwargs)

    def _rerun_plain(self, model: nn.Module, args: Any, kwargs: Any, failure: str | None) -> Any:
        """After an error, or (`failure` is `None`) an output that is not finite."""
        not_finite = NonFiniteError(f"{type(model).__name__} returned NaN or infinity")
        if self.options.strict:
            raise not_finite
        output = self._run_plain(model, args, kwargs)
        if not arguments.are_finite(arguments.largest_magnitudes(output)):
            raise not_finite
        reason = f"was rerun by diffusers after {failure or 'an output that was not finite'}"
        if ("", reason) not in self.fallbacks:
            warnings.warn(f"surestep: {type(model).__name__} {reason}", stacklevel=1)
        self._fall_back("", reason)
        return output

    def _run_fast(self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor) -> tuple[Any, Tensor]:
        """The output and its largest magnitudes, both perhaps still being computed."""
        if sample.device != self.device:
            self.device, self._survey = sample.device, None
        key, named, scale = self._graph_key(model, args, kwargs, sample)
        graph = self._graphs.get(key)
        # Replay first and check the model while the card works. A change drops the graph, and its result.
        if graph is not None and self._scales is not None and self._scales.refresh():
            output, magnitudes = graph.replay(named)
            self.survey(model, for_graph=True)
            if self._graphs.get(key) is graph:
                return _scaled(output, magnitudes, scale)
        del graph
        survey = self.survey(model, for_graph=key is not None)
        if self._scales is None or not self._scales.refresh():
            self._graphs.reset()
            self._scales = Scales(survey.names, sample.device)
        trusted = survey.is_trusted and self._scales.refresh()
        if key is not None and not trusted:
            self._refuse_graph(_why_untrusted(survey))
        elif key is not None and self._graphs.is_warm(key):
            if graph := self._capture(model, survey, key, named, sample):
                return _scaled(*graph.replay(named), scale)

        if key is not None and trusted:  # With the graph's own arguments, so that both give the same bits.
            args, kwargs = (), named
        else:
            scale = 1.0
        output, is_clean = self._run_blocks(model, survey, trusted, sample, args, kwargs)
        if key is not None and trusted:
            if is_clean:
                self._graphs.note_run(key)
            else:  # diffusers' own code may have read a strength in Python.
                self._refuse_graph("a block fell back")
        return _scaled(output, arguments.largest_magnitudes(output), scale)

    def _graph_key(
        self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor
    ) -> tuple[Hashable, Any, float]:
        """The key, the arguments and the output's scale, or no key if the call is not one for a graph."""
        if self.options.graphs is False or not sample.is_cuda:
            return None, None, 1.0
        try:
            named = by_name(model, args, kwargs)
            if self.options.graphs == "auto" and not conventions.launches_dominate(model, named):
                return None, None, 1.0
            conventions.timestep_as_tensor(model, named)
            scale = conventions.take_output_scale(model, named)
            return graphs.key_for(named), named, scale
        except TypeError as error:
            self._refuse_graph(f"it {error}")
            return None, None, 1.0

    def _capture(
        self, model: nn.Module, survey: Survey, key: Hashable, named: Any, sample: Tensor
    ) -> graphs.Graph | None:
        def run(own: dict[str, Any]) -> Any:
            return self._run_blocks(model, survey, True, sample, (), own)[0]

        try:
            graph = self._graphs.capture(key, run, named, sample.device, survey.snapshot.tensors)
        except Exception as error:
            if self.options.strict:
                raise
            self._graphs.refused.add(key)
            self._refuse_graph(f"capture failed with {one_line(error)}")
            return None
        self.graphs_captured += 1
        return graph

    def _refuse_graph(self, reason: str) -> None:
        self._fall_back("", f"has no CUDA graph: {reason}", is_failure=self.options.graphs is True)

    def _run_blocks(
        self, model: nn.Module, survey: Survey, trusted: bool, sample: Tensor, args: Any, kwargs: Any
    ) -> tuple[Any, bool]:
        """The output, and whether every block ran as rewritten."""
        why_no_kernels(sample.device)  # A bad SURESTEP_KERNELS is an error, not a failed probe.
        rewrites, barred = survey.rewrites, survey.barred(sample.device, sample.dtype)
        if is_block(model) and not survey.model_alteration and (rewrite := rewrite_for(model, "")):
            rewrites = rewrites | {model: rewrite}
            if reason := probe.why_distrusted(model, rewrite, sample.device, sample.dtype):
                barred = barred | {model: reason}
        assert self._scales is not None
        scales = self._scales.tensors if trusted else {}
        call = Call(
            survey.foreign,
            barred,
            trusted,
            scales,
            dict(survey.unreachable),
            graphs.side_stream(sample.device),
        )
        state = Running(call, rewrites, set())
        # Only outside inference mode do tensors count the writes to them, which `Call.recall` relies on.
        with torch.inference_mode(False) if trusted else nullcontext(), torch.no_grad(), running(state):
            output = run_block(model, arguments.fresh(args), arguments.fresh(kwargs))
            output = arguments.map_tensors(Tensor.contiguous, output)
        self.declined = {survey.names.get(block, "") for block in state.declined}
        for module, reason in call.fallbacks.items():
            self._fall_back(survey.names.get(module, ""), reason, is_failure=IGNORED not in reason)
        return output, not call.fallbacks

    def _fall_back(self, name: str, reason: str, is_failure: bool = True) -> None:
        if is_failure and self.options.strict:
            raise SurestepError(f"strict mode: {name or 'the model'} {reason}")
        self.fallbacks[name, reason] = None


def _why_untrusted(survey: Survey) -> str:
    for module, reason in survey.foreign.items():
        return f"{survey.names[module]} {reason}"
    return (
        f"it {survey.model_alteration}" if survey.model_alteration else "an adapter's scale is not a number"
    )


def _scaled(output: Any, magnitudes: Tensor, scale: float) -> tuple[Any, Tensor]:
    if scale == 1:
        return output, magnitudes
    return arguments.map_tensors(lambda tensor: tensor * scale, output), magnitudes * scale
