"""One accelerated model: the choice of an executor or its own forward, and the check of the output."""

import threading
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surestep.errors import NonFiniteError, SurestepError, one_line
from surestep.models import spec_for
from surestep.ops.backend import HALVES
from surestep.runtime.dispatch import Invocation, run_plain
from surestep.runtime.executors.base import Attempt, Executor, Outcome
from surestep.runtime.executors.compiled import Compiled
from surestep.runtime.executors.fp32 import InFp32
from surestep.runtime.executors.graph_only import GraphOnly
from surestep.runtime.executors.graphs import Pool
from surestep.runtime.executors.rewritten import Rewritten
from surestep.runtime.guards import calls
from surestep.runtime.guards.scan import Scan
from surestep.runtime.options import Options
from surestep.runtime.recovery import non_finite, oom, upcasting
from surestep.runtime.recovery.launch_limits import within_launch_limits
from surestep.runtime.stats import Stats
from surestep.runtime.step_cache import schedule
from surestep.utils import arguments
from surestep.utils.reasons import Code, Reason
from surestep.weights import layout
from surestep.weights.source import Resident, WeightSource

_NEEDS_GRADIENTS = Reason("needs gradients", Code.NEEDS_GRADIENTS)
_NOT_FINITE = Reason("an output that was not finite", Code.NOT_FINITE)
_NO_SAMPLE = Reason("has no floating-point input with 3 or more dimensions")


class Engine:
    """Is handed its model in each call: holding it would keep it alive until the garbage collector runs."""

    def __init__(self, options: Options) -> None:
        self.stats = Stats()
        self._lock = threading.RLock()
        self._is_migrated = False
        self.configure(options, Pool())

    def configure(self, options: Options, pool: Pool, source: WeightSource | None = None) -> None:
        with self._lock:
            source = source or Resident()
            executors: dict[str, Executor[Any]] = {
                "rewritten": Rewritten(options, self.stats, pool, source),
                "compiled": Compiled(options, self.stats, pool, source),
                "graph_only": GraphOnly(options, self.stats, pool, source),
            }
            self.stats.fallbacks.clear()
            self.stats.attention = None
            self.options, self._pool, self._source, self._executors = options, pool, source, executors

    def use_source(self, source: WeightSource | None) -> None:
        self.configure(self.options, self._pool, source)

    def executor(self, model: nn.Module) -> Executor[Any]:
        return self._executors[spec_for(model).executor]

    def scan(self, model: nn.Module) -> Scan:
        with self._lock:
            return self.executor(model).scan(model)

    def __call__(self, model: nn.Module, call: Invocation) -> Any:
        with self._source.acquire(model):
            return self._call(model, call)

    def _call(self, model: nn.Module, call: Invocation) -> Any:
        spec = spec_for(model)
        if spec.why_disabled:
            return self._decline(model, call, Reason(spec.why_disabled))
        if spec.executor == "graph_only":
            return self._run_unchecked(model, call, spec.inputs.latents)
        plan = schedule.plan_for(model, self.options)
        if plan is None:
            with self._lock:
                call = self._executors[spec.executor].replay_early(model, call)
            return self.guard(model, call)
        with self._lock:
            return schedule.run(model, call, plan, partial(self.guard, model), self.options, self.stats)

    def guard(self, model: nn.Module, call: Invocation) -> Any:
        """One call, whatever the step cache would make of it."""
        if not self._is_migrated:  # Here, since a pickle builds the engine before the model.
            layout.migrate(model.modules())
            self._is_migrated = True
        inputs = arguments.tensors_in((call.args, call.kwargs))
        sample = next((tensor for tensor in inputs if tensor.dim() > 2), None)
        if sample is None or not sample.is_floating_point() or sample.is_meta:
            return self._decline(model, call, _NO_SAMPLE)
        try:
            with within_launch_limits(sample):
                if reason := self._why_plain(model, call, inputs, sample.device.type):
                    return self._decline(model, call, reason)
                with self._lock:
                    return self._run(model, call, sample)
        except (torch.OutOfMemoryError, SurestepError) as error:
            upcasting.undo(model, error)
            raise

    def _run_unchecked(self, model: nn.Module, call: Invocation, input_name: str) -> Any:
        """The model's own kernels run, so there is nothing to recover from."""
        if self.options.quantize:  # A copy of the model has 16-bit weights until now.
            with self._lock:
                self.executor(model).prepare(model)
        sample = call.args[0] if call.args else call.kwargs.get(input_name)
        if not isinstance(sample, Tensor):
            return call.run(model)
        with self._lock:
            return self.executor(model).run(model, call, Attempt(sample)).output

    def _run(self, model: nn.Module, call: Invocation, sample: Tensor) -> Any:
        if self.stats.overflows:
            self.executor(model).prepare(model)  # Other weights get another chance.
        upcasts = self.stats.overflows and sample.dtype in HALVES
        output, failure = self._try_fast(model, call, Attempt(sample, upcasts))
        if failure is _NOT_FINITE and not upcasts and self._may_upcast(model, call, sample):
            output, fp32_failure = self._try_fast(model, call, Attempt(sample, upcasts=True))
            if fp32_failure is None:
                self.stats.overflows, failure = True, None
                self._note_recovery(model, f"runs in fp32 after {_NOT_FINITE}")
        if failure is not None:
            return self._recover(model, call, sample, _NOT_FINITE if upcasts else failure)
        self.stats.note_call(sample, call)
        return output

    def _may_upcast(self, model: nn.Module, call: Invocation, sample: Tensor) -> bool:
        if sample.dtype not in HALVES or self.options.strict or _why_no_rerun(model, call):
            return False
        return not non_finite.bad_argument(calls.named_arguments(model, call))

    def _try_fast(self, model: nn.Module, call: Invocation, attempt: Attempt) -> tuple[Any, Reason | None]:
        """The output, or else what went wrong."""
        try:
            if attempt.upcasts:
                output = non_finite.run_in_fp32(
                    lambda upcast: self._run_fast(model, upcast, attempt).output, call, attempt.sample.dtype
                )
                outcome = Outcome.of(output)
            else:
                outcome = self._run_fast(model, call, attempt)
            return (outcome.output, None) if arguments.are_finite(outcome.magnitudes) else (None, _NOT_FINITE)
        except (SurestepError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self.options.strict or _why_no_rerun(model, call):
                raise
            return None, Reason(one_line(error))

    def _run_fast(self, model: nn.Module, call: Invocation, attempt: Attempt) -> Outcome:
        executor = self.executor(model)

        def run(slice_elements: int = 0) -> Outcome:
            return executor.run(model, call, Attempt(attempt.sample, attempt.upcasts, slice_elements))

        # Each retry comes after the handler, whose traceback holds the failed call's tensors.
        try:
            return run()
        except torch.OutOfMemoryError:
            # Not the graph itself, which would keep the whole pool's memory during the retry.
            has_graphs = self._pool.any_graph_on(attempt.sample.device) is not None
            holds_vram = has_graphs or type(self._source) is not Resident
            if not (isinstance(executor, Rewritten) or holds_vram) or _why_no_rerun(model, call):
                raise
        has_freed_vram = self._pool.drop_graphs() | self._source.make_room()
        if not isinstance(executor, Rewritten):
            return run()
        if has_freed_vram:
            with suppress(torch.OutOfMemoryError):
                return run()
        outcome = oom.run_in_slices(run, attempt.sample.device)
        self._note_recovery(model, "ran out of memory, and was rerun in slices")
        return outcome

    def _why_plain(
        self, model: nn.Module, call: Invocation, inputs: list[Tensor], device_type: str
    ) -> Reason | None:
        if torch.is_grad_enabled():
            if any(tensor.requires_grad for tensor in (*inputs, *model.parameters())):
                return _NEEDS_GRADIENTS
            # Users' code may bring in a tensor being trained.
            if call.is_replaced or not self.scan(model).runs_only_known_code:
                return _NEEDS_GRADIENTS
        return calls.why_eager_here(device_type)

    def _decline(self, model: nn.Module, call: Invocation, reason: Reason) -> Any:
        self.stats.fall_back("", reason, self.options.strict)
        self.stats.note_plain_call()
        return self._run_plain(model, call)

    def _run_plain(self, model: nn.Module, call: Invocation) -> Any:
        if type(self._source) is not Resident:
            with self._lock:
                self.executor(model).prepare(model)  # Only a patched block acquires its weights.
        return run_plain(model, call, self._source)

    def _recover(self, model: nn.Module, call: Invocation, sample: Tensor, failure: Reason) -> Any:
        """Rerun with diffusers' own code, in fp32 if half precision gave no finite output."""
        name, is_not_finite = type(model).__name__, failure.code is Code.NOT_FINITE
        upcasts = is_not_finite and sample.dtype in HALVES and not self.options.strict

        def rerun() -> Any:
            if upcasts:
                with InFp32():
                    return non_finite.run_in_fp32(partial(self._run_plain, model), call, sample.dtype)
            return self._run_plain(model, call.mapped())

        def not_finite(origin: str) -> NonFiniteError:
            return NonFiniteError(f"{name} returned NaN or infinity, which began in {origin}")

        if is_not_finite:
            if origin := non_finite.bad_argument(calls.named_arguments(model, call)):
                if not arguments.non_finite_input_is_allowed.get():
                    raise not_finite(origin)
                self._note_recovery(
                    model, f"was given NaN or infinity in {origin}, so diffusers ran that call"
                )
                self.stats.note_plain_call()
                return self._run_plain(model, call.mapped())
            if obstacle := _why_no_rerun(model, call):
                raise NonFiniteError(f"{name} returned NaN or infinity, and cannot be rerun: it {obstacle}")
            if self.options.strict:
                raise not_finite(non_finite.first_fault(model, rerun))
        output = rerun()
        if not arguments.is_finite(output):
            if not is_not_finite:
                return self._recover(model, call, sample, _NOT_FINITE)
            raise not_finite(non_finite.first_fault(model, rerun))
        self.stats.note_plain_call()
        self._note_recovery(model, f"was rerun by diffusers{' in fp32' * upcasts} after {failure}")
        return output

    def _note_recovery(self, model: nn.Module, text: str) -> None:
        if ("", text) not in self.stats.fallbacks:
            warnings.warn(f"surestep: {type(model).__name__} {text}", stacklevel=1)
        self.stats.fall_back("", Reason(text))


def _why_no_rerun(model: nn.Module, call: Invocation) -> Reason | None:
    if not spec_for(model).is_transformer:
        return None
    if calls.is_parallel(model):
        return Reason("has to keep in step with other processes")
    return calls.why_calls_matter(model, call)
