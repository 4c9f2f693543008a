"""One model's call through its rewritten blocks, from a graph where there is one."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.errors import one_line
from surestep.models import ModelSpec, spec_for
from surestep.ops.backend import outruns_host, why_no_kernels
from surestep.ops.op import failures
from surestep.runtime import attention, quantizing
from surestep.runtime.dispatch import Invocation
from surestep.runtime.executors import graphs, staging
from surestep.runtime.executors.base import Attempt, Executor, Outcome
from surestep.runtime.executors.block_runner import BlockRunner
from surestep.runtime.executors.lora_scale import lora_scale_applied
from surestep.runtime.executors.scales import Scales
from surestep.runtime.guards.calls import why_eager_here
from surestep.runtime.guards.late_check import LateCheck, ModelChangedError, can_start_again
from surestep.runtime.guards.scan import RewriteScan
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils import arguments
from surestep.utils.reasons import REPLACED, Reason
from surestep.utils.signatures import by_name
from surestep.weights import layout
from surestep.weights.source import Resident, WeightSource

# Laying weights out again costs more than a few calls gain. So when other code has used them before each of
# so many calls in a row, they stay contiguous for a while.
_MOST_LAYOUTS_LOST, _CALLS_WITHOUT_LAYOUT = 3, 200


class _GraphCall(NamedTuple):
    """A call in the form that a graph takes: with every argument by name."""

    key: Hashable
    call: Invocation
    output_scale: float


def _graph_key(named: dict[str, Any], forward: Any, upcasts: bool) -> Hashable:
    return arguments.describe(named), forward, upcasts


class Rewritten(Executor[RewriteScan]):
    def __init__(self, options: Options, stats: Stats, pool: graphs.Pool, source: WeightSource) -> None:
        super().__init__(options, stats)
        self._source = source
        self._scales: Scales | None = None
        self._graphs: graphs.Graphs[graphs.Graph] = graphs.Graphs(pool)
        self._weights_key: Hashable = None
        self._blocks = BlockRunner(options, stats, source)
        self._layouts_lost = self._calls_without_layout = 0
        self._late_check: LateCheck | None = None

    def replay_early(self, model: nn.Module, call: Invocation) -> Invocation:
        # Adapters' strengths and streamed weights have to be in place before a replay.
        if self._scales is None or self._scales.tensors or type(self._source) is not Resident:
            return call
        if call.forward is not None or torch.is_grad_enabled() or self._stats.overflows:
            return call
        with suppress(Exception):  # `run` meets it again, and knows what to do.
            named = by_name(model, call.args, call.kwargs)
            graph = self._graphs.get(_graph_key(named, None, upcasts=False))
            if graph is not None and not why_eager_here(graph.device.type):
                return call._replace(replayed=(weakref.ref(graph), graph.replay(named)))
        return call

    def run(self, model: nn.Module, call: Invocation, attempt: Attempt) -> Outcome:
        spec = spec_for(model)
        with lora_scale_applied(model, spec, call) as unscaled:
            return self._run(model, spec, unscaled, attempt)

    def reset(self) -> None:
        self._graphs.reset()
        self._blocks.reset()
        self._scales = self._late_check = None

    def notes(self, model: nn.Module, scan: RewriteScan) -> Iterator[str]:
        yield from quantizing.notes(model, self._options, self._stats)
        yield from attention.notes(self._stats)
        if self._stats.device is not None and (no_kernels := why_no_kernels(self._stats.device)):
            yield f"on PyTorch ops: {no_kernels}"

    def _new_scan(self, model: nn.Module) -> RewriteScan:
        return RewriteScan(model, self._options)

    def _prepare_weights(self, model: nn.Module, scan: RewriteScan) -> None:
        super()._prepare_weights(model, scan)
        if scan.weights_stay_put:
            exposed, groups = scan.exposed_modules(), list(scan.spec.packed_groups(model))
            layout.disarrange(exposed, (group for group in groups if exposed.issuperset(group)))
            ours = () if self._calls_without_layout else (m for m in model.modules() if m not in exposed)
            layout.arrange(ours, (group for group in groups if exposed.isdisjoint(group)))

    def _run(self, model: nn.Module, spec: ModelSpec, call: Invocation, attempt: Attempt) -> Outcome:
        device = attempt.sample.device
        if device != self._stats.device:
            self._prepared, self._stats.device = None, device
            self.reset()
        self._pace_layouts()
        staged = staging.staged_call(model, spec, call)
        is_capturable = staged is not None or spec.staged_forward is None
        graph_call = self._as_graph_call(model, spec, staged or call, attempt) if is_capturable else None
        if graph_call is not None:
            if outcome := self._replay(model, graph_call):
                return outcome
            self._graphs.follow_settings()
        late, may_check_late = self._late_check, graph_call is None and can_start_again(model, spec, call)
        if may_check_late and late is not None and late.scan is self._prepared and late.may_start(model):
            with suppress(ModelChangedError), late.finishing(model):
                return self._run_prepared(model, late.scan, call, staged, None, attempt)
        scan = self.prepare(model, every_weight=graph_call is not None)
        is_steady = scan.runs_only_known_code and scan.weights_stay_put
        if may_check_late and is_steady and (late is None or late.scan is not scan):
            self._late_check = LateCheck(model, scan)
        return self._run_prepared(model, scan, call, staged, graph_call, attempt)

    def _run_prepared(
        self,
        model: nn.Module,
        scan: RewriteScan,
        call: Invocation,
        staged: Invocation | None,
        graph_call: _GraphCall | None,
        attempt: Attempt,
    ) -> Outcome:
        spec, device = scan.spec, attempt.sample.device
        if self._scales is None or not self._scales.refresh():
            self._graphs.reset()
            self._scales = Scales(scan.names, device)
        is_trusted = scan.is_trusted and not call.is_replaced
        scales = self._scales if is_trusted and self._scales.refresh() else None
        if staged is not None and scales is not None:
            if reason := staging.why_failed(model, spec, device):
                self._stats.fall_back("", reason.after("keeps its own forward, which"), self._options.strict)
                graph_call = None
            else:
                call = staged
        if graph_call is not None:
            if scales is None:
                self._refuse_graph(spec, scan.why_untrusted() or "an adapter's scale is not a number")
            elif graphs.can_capture(device, not (scan.capturable or self._source.is_streaming())):
                return self._warm_up_or_capture(model, scan, scales, graph_call, attempt)
            else:
                self._refuse_graph(spec, "the cudaMallocAsync allocator cannot capture this model safely")
        return Outcome.of(self._blocks.run(model, scan, scales, call, attempt)[0])

    def _pace_layouts(self) -> None:
        is_lost = self._prepared is not None and self._prepared.snapshot.has_lost_layout()
        self._layouts_lost = self._layouts_lost + 1 if is_lost else 0
        if self._layouts_lost >= _MOST_LAYOUTS_LOST:
            self._calls_without_layout = _CALLS_WITHOUT_LAYOUT
        elif self._calls_without_layout:
            self._calls_without_layout -= 1
            if not self._calls_without_layout:
                self._graphs.reset()
                self._prepared = None

    def _as_graph_call(
        self, model: nn.Module, spec: ModelSpec, call: Invocation, attempt: Attempt
    ) -> _GraphCall | None:
        if self._options.graphs is False or spec.graph_limit is None or attempt.slice_elements:
            return None
        if not graphs.can_capture(attempt.sample.device, only_our_code=True):
            return None
        if (weights := self._source.graph_key()) != self._weights_key:
            self._graphs.reset()
            self._weights_key = weights
        is_automatic, is_fast_gpu = self._options.graphs == "auto", outruns_host(attempt.sample.device)
        # Moving blocks drops the graph, and on most GPUs it would save less than a capture costs.
        if weights is None or (is_automatic and not is_fast_gpu and self._source.is_streaming()):
            return None
        # In 8 bits the GPU's work halves, and the host's grows.
        limit = spec.graph_limit * (4 if self._options.quantize and is_fast_gpu else 1)
        if call.is_replaced:
            self._refuse_graph(spec, f"it {REPLACED}")
            return None
        try:
            named = by_name(model, call.args, call.kwargs)
            inputs = spec.inputs_of(model, named)
            size = sum(map(Tensor.numel, arguments.tensors_in(named.get(inputs.latents))))
            if is_automatic and not 0 < size <= limit:
                return None
            # So that one graph serves every step and every strength.
            if isinstance(timestep := named.get(inputs.timestep), int | float):
                is_float = isinstance(timestep, float) and not spec.has_integer_timesteps
                dtype = torch.float64 if is_float else torch.int64
                named[inputs.timestep] = torch.tensor(timestep, dtype=dtype, device="cpu")
            has_strength = isinstance(named.get(inputs.strength), int | float)
            scale = float(named.pop(inputs.strength)) if has_strength else 1.0
            key = _graph_key(named, call.forward, attempt.upcasts)
        except TypeError as error:
            self._refuse_graph(spec, f"it {error}")
            return None
        named_call = Invocation((), named, call.forward, call.skipped, replayed=call.replayed)
        return _GraphCall(key, named_call, scale)

    def _replay(self, model: nn.Module, graph_call: _GraphCall) -> Outcome | None:
        """Replay first, and check the model while the GPU works. A change drops the graph and its result."""
        key, call, output_scale = graph_call
        graph = self._graphs.get(key)
        if graph is None or self._scales is None or not self._scales.refresh():
            return None
        if call.replayed is not None and call.replayed[0] == weakref.ref(graph):
            outcome = call.replayed[1]
        else:
            self._source.ready_for_graph()
            outcome = graph.replay(call.kwargs, output_scale)
        self._graphs.follow_settings()
        if graph.snapshot is None or not graph.snapshot.holds(model, every_weight=True):
            scan = self.prepare(model, every_weight=True)
            # Checking the whole model takes longer than one of the step cache's short steps.
            if call.skipped:
                graph.snapshot = scan.take_snapshot(model, call.skipped)
        return outcome if self._graphs.get(key) is graph else None

    def _warm_up_or_capture(
        self, model: nn.Module, scan: RewriteScan, scales: Scales, graph_call: _GraphCall, attempt: Attempt
    ) -> Outcome:
        """Both take the graph's form of the arguments, so that they give the same bits."""
        key, call, output_scale = graph_call

        def run(named: dict[str, Any]) -> Any:
            with self._source.capturing():
                return self._blocks.run(model, scan, scales, call._replace(kwargs=named), attempt)[0]

        if self._graphs.is_warm(key):
            weights = scan.snapshot.buffers()
            self._source.ready_for_graph()
            try:
                graph = self._graphs.capture(key, run, call.kwargs, attempt.sample.device, weights)
            except Exception as error:
                if self._options.strict:
                    raise
                self._graphs.refuse(key)
                self._refuse_graph(scan.spec, f"capture failed with {one_line(error)}")
            else:
                self._stats.graphs_captured += 1
                return graph.replay(call.kwargs, output_scale)
        disabled = len(failures)
        output, obstacle = self._blocks.run(model, scan, scales, call, attempt)
        if obstacle:
            self._refuse_graph(scan.spec, obstacle)
        elif len(failures) == disabled:  # Or the next call takes other kernels, which have yet to run.
            self._graphs.note_run(key)
        return Outcome.of(output, output_scale)

    def _refuse_graph(self, spec: ModelSpec, cause: str) -> None:
        is_strict = self._options.strict and self._options.graphs is True and not spec.is_transformer
        self._stats.fall_back("", Reason(f"has no CUDA graph: {cause}"), is_strict)
