"""One model's call through its rewritten blocks, from a graph where there is one."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.blocks.call import Call
from surestep.blocks.vae.decoders import OOM_REWRITES
from surestep.errors import one_line
from surestep.models.rewrites import is_block, rewrite_for
from surestep.ops.backend import kernel_failures, pinned_backend, small_images, why_no_kernels
from surestep.ops.fp8 import has_fp8_matmuls
from surestep.ops.op import checking, failures
from surestep.ops.values import buffers_of
from surestep.runtime import conventions
from surestep.runtime.dispatch import STAND_IN, ReplacedForward, Running, run_block, running
from surestep.runtime.executors import graphs
from surestep.runtime.executors.scales import Scales
from surestep.runtime.guards import probe
from surestep.runtime.guards.opaque import IGNORED, REPLACED
from surestep.runtime.guards.scan import Scan
from surestep.runtime.recovery import non_finite
from surestep.runtime.stats import Options, Stats
from surestep.runtime.step_cache import deep_cache
from surestep.utils import arguments
from surestep.utils.signatures import by_name

# Laying weights out again costs more than a few calls gain. So when other code has used them before each of
# so many calls in a row, they stay contiguous for a while.
_MOST_LAYOUTS_LOST, _CALLS_WITHOUT_LAYOUT = 3, 200
_MOST_CHECKED_CALLS = 256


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
    upcasts: bool


class FastPath:
    def __init__(self, options: Options, stats: Stats, pool: graphs.Pool) -> None:
        self._options, self._stats = options, stats
        self._scan: Scan | None = None
        self._scales: Scales | None = None
        self._graphs = graphs.Graphs(pool)
        # The calls whose ops have been checked, for the model as it is now.
        self._checked: set[Hashable] = set()
        self._layouts_lost = self._calls_without_layout = 0

    def scan(self, model: nn.Module, for_graph: bool = False) -> Scan:
        """The model as it is now. Graphs of any other state are dropped."""
        if for_graph:
            self._graphs.follow_settings()
        old, device = self._scan, self._stats.device
        if old is not None and old.snapshot.holds(model, every_weight=for_graph):
            return old
        new = Scan(model, self._options, device is not None, transposes=not self._calls_without_layout)
        if old is None or not old.snapshot.equals(new.snapshot):
            self._graphs.reset()
            self._checked.clear()
            self._scales = None
            self._stats.forget_model()
        self._scan = new  # Last, so that no interrupt leaves it beside the old graphs.
        return new

    def run(
        self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor, upcasts: bool, slice_elements: int = 0
    ) -> Outcome:
        """`upcasts` and `slice_elements` are as `Call` has them. A call in slices has no graph."""
        if sample.device != self._stats.device:
            self._graphs.reset()
            self._scan, self._stats.device = None, sample.device
        self._pace_layouts()
        call = None if slice_elements else self._as_graph_call(model, args, kwargs, sample, upcasts)
        if call is not None and (outcome := self._replay(model, call)):
            return outcome
        scan = self.scan(model, for_graph=call is not None)
        if self._scales is None or not self._scales.refresh():
            self._graphs.reset()
            self._scales = Scales(scan.names, sample.device)
        is_trusted = scan.is_trusted and not _is_replaced(kwargs)
        scales = self._scales if is_trusted and self._scales.refresh() else None
        if call is not None:
            if scales is not None:
                return self._warm_up_or_capture(model, scan, scales, sample, call)
            self._refuse_graph(model, scan.why_untrusted() or "an adapter's scale is not a number")
        output, _ = self._run_blocks(model, scan, scales, sample, args, kwargs, upcasts, slice_elements)
        return Outcome(output, arguments.largest_magnitudes(output))

    def _pace_layouts(self) -> None:
        is_lost = self._scan is not None and self._scan.snapshot.has_lost_layout()
        self._layouts_lost = self._layouts_lost + 1 if is_lost else 0
        if self._layouts_lost >= _MOST_LAYOUTS_LOST:
            self._calls_without_layout = _CALLS_WITHOUT_LAYOUT
        elif self._calls_without_layout:
            self._calls_without_layout -= 1
            if not self._calls_without_layout:
                self._graphs.reset()
                self._scan = None

    def _as_graph_call(
        self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor, upcasts: bool
    ) -> _GraphCall | None:
        if self._options.graphs is False or not sample.is_cuda or not conventions.takes_graphs(model):
            return None
        if _is_replaced(kwargs):
            self._refuse_graph(model, f"it {REPLACED}")
            return None
        try:
            named = by_name(model, args, kwargs)
            if self._options.graphs == "auto" and not conventions.launches_dominate(model, named):
                return None
            conventions.timestep_as_tensor(model, named)
            scale = conventions.take_output_scale(model, named)
            return _GraphCall((arguments.describe(named), upcasts), named, scale, upcasts)
        except TypeError as error:
            self._refuse_graph(model, f"it {error}")
            return None

    def _replay(self, model: nn.Module, call: _GraphCall) -> Outcome | None:
        """Replay first, and check the model while the GPU works. A change drops the graph and its result."""
        graph = self._graphs.get(call.key)
        if graph is None or self._scales is None or not self._scales.refresh():
            return None
        outcome = Outcome(*graph.replay(call.named, call.output_scale))
        if graph.snapshot is not None and graph.snapshot.holds(model, every_weight=True):
            self._graphs.follow_settings()
        else:
            scan = self.scan(model, for_graph=True)
            # Checking the whole model takes longer than one of the step cache's short steps.
            if resting := deep_cache.resting_blocks(model, call.named):
                graph.snapshot = scan.snapshot_without(model, resting)
        return outcome if self._graphs.get(call.key) is graph else None

    def _warm_up_or_capture(
        self, model: nn.Module, scan: Scan, scales: Scales, sample: Tensor, call: _GraphCall
    ) -> Outcome:
        """Both take the graph's form of the arguments, so that they give the same bits."""

        def run(named: dict[str, Any]) -> tuple[Any, str | None]:
            return self._run_blocks(model, scan, scales, sample, (), named, call.upcasts)

        if self._graphs.is_warm(call.key):
            held = (buffer for weight in scan.snapshot.held for buffer in buffers_of(weight.stored.quantized))
            weights = [*scan.snapshot.tensors, *held]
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
                self._stats.graphs_captured += 1
                return Outcome(*graph.replay(call.named, call.output_scale))
        disabled = len(failures)
        output, obstacle = run(call.named)
        if obstacle:
            self._refuse_graph(model, obstacle)
        elif len(failures) == disabled:  # Or the next call takes other kernels, which have yet to run.
            self._graphs.note_run(call.key)
        return Outcome(output, arguments.largest_magnitudes(output)).scaled(call.output_scale)

    def _refuse_graph(self, model: nn.Module, reason: str) -> None:
        is_error = (
            self._options.strict and self._options.graphs is True and not conventions.is_transformer(model)
        )
        self._stats.fall_back("", f"has no CUDA graph: {reason}", is_error)

    def _run_blocks(
        self,
        model: nn.Module,
        scan: Scan,
        scales: Scales | None,
        sample: Tensor,
        args: Any,
        kwargs: Any,
        upcasts: bool,
        slice_elements: int = 0,
    ) -> tuple[Any, str | None]:
        """The output, and why no graph may hold this call. `scales` comes only with a trusted model."""
        device, dtype, trusted = sample.device, torch.float32 if upcasts else sample.dtype, scales is not None
        why_no_kernels(device)  # A back end that is forced but missing is an error, not a failed probe.
        rewrites, failed_probe = scan.rewrites, scan.failed_probe(device, dtype)
        rewrite = rewrite_for(model, "") if is_block(model) else None
        if slice_elements and trusted:
            rewrite = OOM_REWRITES.get(type(model), rewrite)
        if rewrite and not scan.model_alteration:
            rewrites = rewrites | {model: rewrite}
            failed_probe = failed_probe | probe.failing({model: rewrite}, device, dtype)
        strengths = scales.tensors if scales else {}
        # A transformer with a forward of its own may hand results back through its arguments.
        if trusted or not conventions.is_transformer(model):
            args, kwargs = arguments.fresh((args, kwargs))
        fallbacks, side_stream = dict(scan.unreachable), graphs.side_stream(device)
        call = Call(
            scan.opaque,
            failed_probe,
            trusted,
            strengths,
            fallbacks,
            side_stream,
            slice_elements,
            scan.capturable,
        )
        call.quantizes = bool(scan.quantized_layers) and has_fp8_matmuls(device, dtype)
        call.owns_caches = trusted and conventions.reads_caches_once(model)
        call.upcasts, call.is_watched = upcasts, scan.is_watched or _is_replaced(kwargs)
        self._stats.multiplies_in_fp8 = call.quantizes
        state = Running(call, rewrites, set())
        form = _form_of(args, kwargs), slice_elements, trusted, len(failures), graphs.read_settings()
        # Only outside inference mode do tensors count the writes to them, which `Call.recall` relies on.
        with (
            torch.inference_mode(False) if trusted else nullcontext(),
            torch.no_grad(),
            running(state),
            pinned_backend(),
            small_images(scan.has_small_images),
            checking(form not in self._checked),
            non_finite.InFp32() if upcasts else nullcontext(),
        ):
            output = run_block(model, args, kwargs)
            output = arguments.map_tensors(Tensor.contiguous, output)
        if len(self._checked) >= _MOST_CHECKED_CALLS:
            self._checked.clear()
        self._checked.add(form)
        self._note_failed_kernels(device)
        self._stats.declined = {scan.names.get(block, "") for block in state.declined}
        blocks = (*scan.taken, *[model] * (model in rewrites and is_block(model)))
        self._stats.was_fast = any(block not in state.declined and block not in scan.slow for block in blocks)
        for module, reason in call.fallbacks.items():
            self._stats.fall_back(
                scan.names.get(module, ""), reason, self._options.strict and IGNORED not in reason
            )
        # diffusers' own code may have read an adapter's strength in Python.
        return output, "a block fell back" if call.fallbacks else call.why_no_graph

    def _note_failed_kernels(self, device: torch.device) -> None:
        reasons = [
            f"goes without {name}, which {fault}" for (name, on), fault in failures.items() if on == device
        ]
        if device in kernel_failures:
            reasons.append("runs on PyTorch's operations, since a kernel failed")
        for reason in reasons:
            self._stats.fall_back("", reason, self._options.strict)


def _is_replaced(kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get(STAND_IN), ReplacedForward)


def _form_of(args: Any, kwargs: dict[str, Any]) -> Hashable:
    """What may send a model's call through other forms of its ops."""
    tensors = arguments.tensors_in((args, kwargs))
    stand_in = kwargs.get(STAND_IN)
    layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
    return layouts, tuple(kwargs), isinstance(stand_in, arguments.Constant) and stand_in
