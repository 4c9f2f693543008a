"""One accelerated model: the choice of the fast path or its own forward, and the check of the output."""

import threading
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surestep.errors import NonFiniteError, SurestepError, one_line
from surestep.ops.backend import HALVES
from surestep.runtime import conventions
from surestep.runtime.dispatch import STAND_IN, ReplacedForward, run_own, running
from surestep.runtime.executors.compiled import CompiledPath
from surestep.runtime.executors.graphs import Pool
from surestep.runtime.executors.rewritten import FastPath, Outcome
from surestep.runtime.guards.regions import Regions
from surestep.runtime.guards.scan import Scan
from surestep.runtime.recovery import non_finite, oom, upcasting
from surestep.runtime.recovery.launch_limits import within_launch_limits
from surestep.runtime.stats import Options, Stats
from surestep.runtime.step_cache import schedule
from surestep.utils import arguments
from surestep.utils.signatures import argument_names
from surestep.weights import layout

_NEEDS_GRADIENTS = "needs gradients"
_NOT_FINITE = "an output that was not finite"
_RUNS_IN_FP32 = f"runs in fp32 after {_NOT_FINITE}"


class Engine:
    """Is handed its model in each call: holding it would keep it alive until the garbage collector runs."""

    def __init__(self, options: Options) -> None:
        self.stats = Stats()
        self._lock = threading.RLock()
        self._is_migrated = False
        self.configure(options, Pool())

    def configure(self, options: Options, pool: Pool) -> None:
        with self._lock:
            paths = FastPath(options, self.stats, pool), CompiledPath(options, self.stats)
            self.stats.fallbacks.clear()
            self.options, self._pool, (self._fast_path, self._compiled_path) = options, pool, paths

    def scan(self, model: nn.Module) -> Scan | Regions:
        with self._lock:
            path = self._compiled_path if conventions.is_compiled(model) else self._fast_path
            return path.scan(model)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan = schedule.plan_for(model, self.options)
        if plan is None:
            return self.guard(model, args, kwargs)

        def call(more: dict[str, Any]) -> Any:
            return self.guard(model, args, kwargs | more)

        with self._lock:
            return schedule.run(model, args, kwargs, plan, call, self.options, self.stats)

    def guard(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One call, whatever the step cache would make of it."""
        if not self._is_migrated:  # Here, since a pickle builds the engine before the model.
            layout.migrate(model.modules())
            self._is_migrated = True
        inputs = arguments.tensors_in((args, kwargs))
        sample = next((tensor for tensor in inputs if tensor.dim() > 2), None)
        if sample is None or not sample.is_floating_point() or sample.is_meta:
            return self._decline(model, args, kwargs, "was given no image of floating-point numbers")
        try:
            with within_launch_limits(sample):
                return self._run(model, args, kwargs, inputs, sample)
        except (torch.OutOfMemoryError, SurestepError) as error:
            upcasting.undo(model, error)
            raise

    def _run(self, model: nn.Module, args: Any, kwargs: Any, inputs: list[Tensor], sample: Tensor) -> Any:
        if reason := self._why_plain(model, kwargs, inputs, sample.device.type):
            return self._decline(model, args, kwargs, reason)
        with self._lock:
            if self.stats.overflows:
                self.scan(model)  # Other weights get another chance.
            upcasts = self.stats.overflows and sample.dtype in HALVES
            output, failure = self._try_fast(model, args, kwargs, sample, upcasts)
            if failure == _NOT_FINITE and not upcasts and self._may_upcast(model, args, kwargs, sample):
                output, wide_failure = self._try_fast(model, args, kwargs, sample, upcasts=True)
                if wide_failure is None:
                    self.stats.overflows, failure = True, None
                    self._note_recovery(model, _RUNS_IN_FP32)
            if failure is not None:
                return self._recover(model, args, kwargs, sample, _NOT_FINITE if upcasts else failure)
            self.stats.note_call(sample, args, kwargs)
            return output

    def _may_upcast(self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor) -> bool:
        if sample.dtype not in HALVES or self.options.strict or _why_no_rerun(model, args, kwargs):
            return False
        return not non_finite.bad_argument(_named(model, args, kwargs))

    def _try_fast(
        self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor, upcasts: bool
    ) -> tuple[Any, str | None]:
        """The output, or else what went wrong."""
        try:
            if upcasts:
                output = non_finite.run_in_fp32(
                    lambda args, kwargs: self._run_fast(model, args, kwargs, sample, upcasts).output,
                    args,
                    kwargs,
                    sample.dtype,
                )
                magnitudes = arguments.largest_magnitudes(output)
            else:
                output, magnitudes = self._run_fast(model, args, kwargs, sample, upcasts)
            return (output, None) if arguments.are_finite(magnitudes) else (None, _NOT_FINITE)
        except (SurestepError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self.options.strict or _why_no_rerun(model, args, kwargs):
                raise
            return None, one_line(error)

    def _run_fast(self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor, upcasts: bool) -> Outcome:
        if conventions.is_compiled(model):
            return self._compiled_path.run(model, args, kwargs, upcasts)
        with conventions.lora_scale_applied(model, kwargs) as unscaled:
            run = partial(self._fast_path.run, model, args, unscaled, sample, upcasts)
            # Each retry comes after the handler, whose traceback holds the failed call's tensors.
            try:
                return run()
            except torch.OutOfMemoryError:
                if _why_no_rerun(model, args, kwargs):
                    raise
            if self._pool.drop_graphs():
                with suppress(torch.OutOfMemoryError):
                    return run()
            outcome = oom.run_in_slices(run, sample.device)
            self._note_recovery(model, "ran out of memory, and was rerun in slices")
            return outcome

    def _why_plain(self, model: nn.Module, kwargs: Any, inputs: list[Tensor], device_type: str) -> str | None:
        if torch.is_grad_enabled():
            if any(tensor.requires_grad for tensor in (*inputs, *model.parameters())):
                return _NEEDS_GRADIENTS
            scan = self.scan(model)
            # Users' code may bring in a tensor being trained.
            is_trusted = isinstance(scan, Scan) and scan.is_trusted and not scan.capturable
            if not is_trusted or isinstance(kwargs.get(STAND_IN), ReplacedForward):
                return _NEEDS_GRADIENTS
        return conventions.why_eager_here(device_type)

    def _decline(self, model: nn.Module, args: Any, kwargs: Any, reason: str) -> Any:
        self.stats.fall_back("", reason, is_error=self.options.strict and reason != _NEEDS_GRADIENTS)
        self.stats.note_plain_call()
        return _run_plain(model, args, kwargs)

    def _recover(self, model: nn.Module, args: Any, kwargs: Any, sample: Tensor, failure: str) -> Any:
        """Rerun with diffusers' own code, in fp32 if half precision gave no finite output."""
        name = type(model).__name__
        upcasts = failure == _NOT_FINITE and sample.dtype in HALVES and not self.options.strict

        def rerun() -> Any:
            if upcasts:
                with non_finite.InFp32():
                    return non_finite.run_in_fp32(partial(_run_plain, model), args, kwargs, sample.dtype)
            return _run_plain(model, *arguments.fresh((args, kwargs)))

        def not_finite(origin: str) -> NonFiniteError:
            return NonFiniteError(f"{name} returned NaN or infinity, which began in {origin}")

        if failure == _NOT_FINITE:
            if origin := non_finite.bad_argument(_named(model, args, kwargs)):
                if not arguments.non_finite_input_is_allowed.get():
                    raise not_finite(origin)
                self._note_recovery(
                    model, f"was given NaN or infinity in {origin}, so diffusers ran that call"
                )
                self.stats.note_plain_call()
                return _run_plain(model, *arguments.fresh((args, kwargs)))
            if obstacle := _why_no_rerun(model, args, kwargs):
                raise NonFiniteError(f"{name} returned NaN or infinity, and cannot be rerun: it {obstacle}")
            if self.options.strict:
                raise not_finite(non_finite.first_fault(model, rerun))
        output = rerun()
        if not arguments.is_finite(output):
            if failure != _NOT_FINITE:
                return self._recover(model, args, kwargs, sample, _NOT_FINITE)
            raise not_finite(non_finite.first_fault(model, rerun))
        self.stats.note_plain_call()
        self._note_recovery(model, f"was rerun by diffusers{' in fp32' * upcasts} after {failure}")
        return output

    def _note_recovery(self, model: nn.Module, reason: str) -> None:
        if ("", reason) not in self.stats.fallbacks:
            warnings.warn(f"surestep: {type(model).__name__} {reason}", stacklevel=1)
        self.stats.fall_back("", reason, is_error=False)


def _why_no_rerun(model: nn.Module, args: Any, kwargs: Any) -> str | None:
    if not conventions.is_transformer(model):
        return None
    if conventions.is_parallel(model):
        return "has to keep in step with other processes"
    return conventions.why_calls_matter(model, _named(model, args, kwargs))


def _named(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(argument_names(model), args, strict=False)) | kwargs


def _run_plain(model: nn.Module, args: Any, kwargs: Any) -> Any:
    with running(None):
        return run_own(model, args, kwargs)
