"""One model's call through its rewritten blocks, from a graph where there is one."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.blocks import is_block, rewrite_for
from surestep.blocks.call import Call
from surestep.blocks.decoders import SLICED_REWRITES
from surestep.blocks.signatures import by_name
from surestep.errors import one_line
from surestep.ops.backend import kernel_failures, pinned_backend, small_pictures, why_no_kernels
from surestep.ops.fp8 import buffers_of, has_fp8_products
from surestep.runtime import arguments, conventions, graphs, probe, shallow
from surestep.runtime.dispatch import Running, run_block, running
from surestep.runtime.ledger import Ledger, Options
from surestep.runtime.scales import Scales
from surestep.runtime.survey import IGNORED, Survey


class Outcome(NamedTuple):
    """An output and its largest magnitudes, both perhaps still being computed."""

    output: Any
    magnitudes: Tensor

    def scaled(self, scale: float) -> "Outcome":
        if scale == 1:
            return self
        return Outcome(
            arguments.map_tensors(lambda tensor: tensor * scale, self.output), self.magnitudes * scale
        )


class _GraphCall(NamedTuple):
    """A call in the form that a graph takes."""

    key: Hashable
    named: dict[str, Any]
    output_scale: float


class FastPath:
    def __init__(self, options: Options, ledger: Ledger, pool: graphs.Pool) -> None:
        self._options, self._ledger = options, ledger
        self._survey: Survey | None = None
        self._scales: Scales | None = None
        self._graphs = graphs.Graphs(pool)

    def survey(self, model: nn.Module, for_graph: bool = False) -> Survey:
        """The model as it is now. Graphs of any other state are dropped."""
        if for_graph:
            self._graphs.follow_settings()
        old, device = self._survey, self._ledger.device
        if old is not None and old.snapshot.holds(model, every_weight=for_graph):
            return old
        self._survey = new = Survey(model, self._options, arranges=device is not None)
        if old is None or not old.snapshot.equals(new.snapshot):
            self._graphs.reset()
            self._scales = None
            self._ledger.forget_model()
        return new

    def run(
        self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor, slice_elements: int = 0
    ) -> Outcome:
        """With `slice_elements`, as `Call` has it, and without a graph."""
        if sample.device != self._ledger.device:
            self._ledger.device, self._survey = sample.device, None
            self._graphs.reset()
        call = None if slice_elements else self._as_graph_call(model, args, kwargs, sample)
        if call is not None and (outcome := self._replay(model, call)):
            return outcome
        survey = self.survey(model, for_graph=call is not None)
        if self._scales is None or not self._scales.refresh():
            self._graphs.reset()
            self._scales = Scales(survey.names, sample.device)
        scales = self._scales if survey.is_trusted and self._scales.refresh() else None
        if call is not None:
            if scales is not None:
                return self._warm_up_or_capture(model, survey, scales, sample, call)
            self._refuse_graph(model, survey.why_untrusted() or "an adapter's scale is not a number")
        output, _ = self._run_blocks(model, survey, scales, sample, args, kwargs, slice_elements)
        return Outcome(output, arguments.largest_magnitudes(output))

    def _as_graph_call(self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor) -> _GraphCall | None:
        if self._options.graphs is False or not sample.is_cuda or not conventions.takes_graphs(model):
            return None
        try:
            named = by_name(model, args, kwargs)
            if self._options.graphs == "auto" and not conventions.launches_dominate(model, named):
                return None
            conventions.timestep_as_tensor(model, named)
            scale = conventions.take_output_scale(model, named)
            return _GraphCall(arguments.describe(named), named, scale)
        except TypeError as error:
            self._refuse_graph(model, f"it {error}")
            return None

    def _replay(self, model: nn.Module, call: _GraphCall) -> Outcome | None:
        """Replay first, and check the model while the card works. A change drops the graph and its result."""
        graph = self._graphs.get(call.key)
        if graph is None or self._scales is None or not self._scales.refresh():
            return None
        outcome = Outcome(*graph.replay(call.named, call.output_scale))
        if graph.snapshot is not None and graph.snapshot.holds(model, every_weight=True):
            self._graphs.follow_settings()
        else:
            survey = self.survey(model, for_graph=True)
            # Checking the whole model takes longer than one of the step cache's short steps.
            if resting := shallow.resting_blocks(model, call.named):
                graph.snapshot = survey.snapshot_without(model, resting)
        return outcome if self._graphs.get(call.key) is graph else None

    def _warm_up_or_capture(
        self, model: nn.Module, survey: Survey, scales: Scales, sample: Tensor, call: _GraphCall
    ) -> Outcome:
        """Both take the graph's form of the arguments, so that they give the same bits."""

        def run(named: dict[str, Any]) -> tuple[Any, str | None]:
            return self._run_blocks(model, survey, scales, sample, (), named)

        if self._graphs.is_warm(call.key):
            held = (buffer for weight in survey.snapshot.held for buffer in buffers_of(weight.stored.narrow))
            weights = [*survey.snapshot.tensors, *held]
            try:
                graph = self._graphs.capture(
                    call.key, lambda own: run(own)[0], call.named, sample.device, weights
                )
            except Exception as error:
                if self._options.strict:
                    raise
                self._graphs.refuse(call.key)
                self._refuse_graph(model, f"capture failed with {one_line(error)}")
            else:
                self._ledger.graphs_captured += 1
                return Outcome(*graph.replay(call.named, call.output_scale))
        output, obstacle = run(call.named)
        if obstacle:
            self._refuse_graph(model, obstacle)
        else:
            self._graphs.note_run(call.key)
        return Outcome(output, arguments.largest_magnitudes(output)).scaled(call.output_scale)

    def _refuse_graph(self, model: nn.Module, reason: str) -> None:
        is_error = (
            self._options.strict and self._options.graphs is True and not conventions.is_transformer(model)
        )
        self._ledger.fall_back("", f"has no CUDA graph: {reason}", is_error)

    def _run_blocks(
        self,
        model: nn.Module,
        survey: Survey,
        scales: Scales | None,
        sample: Tensor,
        args: Any,
        kwargs: Any,
        slice_elements: int = 0,
    ) -> tuple[Any, str | None]:
        """The output, and why no graph may hold this call. `scales` comes only with a trusted model."""
        device, trusted = sample.device, scales is not None
        why_no_kernels(device)  # A back end that is forced but missing is an error, not a failed probe.
        rewrites, barred = survey.rewrites, survey.barred(device, sample.dtype)
        rewrite = rewrite_for(model, "") if is_block(model) else None
        if slice_elements and trusted:
            rewrite = SLICED_REWRITES.get(type(model), rewrite)
        if rewrite and not survey.model_alteration:
            rewrites = rewrites | {model: rewrite}
            barred = barred | probe.distrusted({model: rewrite}, device, sample.dtype)
        if device in kernel_failures:
            self._ledger.fall_back(
                "", "runs on PyTorch's operations, since a kernel failed", self._options.strict
            )
        strengths = scales.tensors if scales else {}
        # A transformer with a forward of its own may hand results back through its arguments.
        if trusted or not conventions.is_transformer(model):
            args, kwargs = arguments.fresh((args, kwargs))
        fallbacks, side_stream = dict(survey.unreachable), graphs.side_stream(device)
        call = Call(
            survey.foreign, barred, trusted, strengths, fallbacks, side_stream, slice_elements, survey.vouched
        )
        call.narrows = bool(survey.held_layers) and has_fp8_products(device, sample.dtype)
        call.owns_caches = trusted and conventions.reads_caches_once(model)
        self._ledger.multiplies_in_fp8 = call.narrows
        state = Running(call, rewrites, set())
        # Only outside inference mode do tensors count the writes to them, which `Call.recall` relies on.
        with (
            torch.inference_mode(False) if trusted else nullcontext(),
            torch.no_grad(),
            running(state),
            pinned_backend(),
            small_pictures(survey.has_small_pictures),
        ):
            output = run_block(model, args, kwargs)
            output = arguments.map_tensors(Tensor.contiguous, output)
        self._ledger.declined = {survey.names.get(block, "") for block in state.declined}
        for module, reason in call.fallbacks.items():
            self._ledger.fall_back(
                survey.names.get(module, ""), reason, self._options.strict and IGNORED not in reason
            )
        # diffusers' own code may have read an adapter's strength in Python.
        return output, "a block fell back" if call.fallbacks else call.why_no_graph
