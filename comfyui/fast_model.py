"""The model that the node returns, and the choice in each step between surestep and ComfyUI's own UNet."""

import logging
import threading
import weakref
from functools import partial
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from torch import Tensor

import surestep
from surestep.errors import one_line
from surestep.runtime.guards.snapshot import Snapshot
from surestep.utils.metrics import distance

from .call_log import CallLog, reason_for
from .comparison import require_close
from .families import UnsupportedError
from .patches import is_core_code, settings_of, why_altered
from .unets.architecture import is_unet
from .unets.runner import Runner

_KEY = "surestep"
_Interrupt = comfy.model_management.InterruptProcessingException


def why_unfit(patcher: Any) -> str | None:
    core = getattr(patcher.model, "diffusion_model", None)
    return (
        None if is_unet(core) else f"it is a {type(core).__name__}, and not the UNet of SD 1.5, SDXL or SVD"
    )


def accelerated(patcher: Any) -> Any:
    """A clone. It shares the UNet with the input, so nothing here may change that."""
    if dispatcher_of(patcher) is not None:
        return patcher
    clone, dispatcher = _resident_clone(patcher), Dispatcher()
    clone.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, _KEY, dispatcher)
    for event in (CallbacksMP.ON_CLEANUP, CallbacksMP.ON_DETACH):
        clone.add_callback_with_key(event, _KEY, dispatcher.release)
    return clone


def dispatcher_of(patcher: Any) -> "Dispatcher | None":
    return next(iter(patcher.get_wrappers(WrappersMP.DIFFUSION_MODEL, _KEY)), None)


def _resident_clone(patcher: Any) -> Any:
    """Dynamic VRAM pages weights in for each layer, so they have no lasting place on the GPU."""
    if patcher.is_dynamic():
        try:
            return patcher.clone(disable_dynamic=True)
        except Exception as error:  # It reloads the model, which not every loader allows.
            logging.getLogger("surestep").warning(
                "surestep cannot turn dynamic VRAM off: %s", one_line(error)
            )
    return patcher.clone()


class Dispatcher:
    """A wrapper around the UNet. Between samplings it holds none of ComfyUI's weights."""

    def __init__(self) -> None:
        self._calls, self._in_step = CallLog(), threading.Lock()
        self._runner: Runner | None = None
        # What the runner was built for, and then how far it was from ComfyUI's UNet, or why it failed.
        self._built_for: Any = None
        self._distance: float | None = None
        self._refusal: str | None = None
        # During a sampling: ComfyUI's UNet as it was last examined, and what that found.
        self._snapshot: Snapshot | None = None
        self._obstacle: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, ()

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """The wrappers that come after this one still run, around `_step`."""
        if torch.compiler.is_compiling():
            return executor(*args, **kwargs)
        core, step = executor.class_obj, partial(self._step, executor.class_obj, executor.original)
        rest = WrapperExecutor.new_class_executor(step, core, executor.wrappers, executor.idx + 1)
        return rest.execute(*args, **kwargs)

    def release(self, *_: Any) -> None:
        """A clone is also detached when it is garbage collected, which may be in the middle of a step."""
        if not self._in_step.locked():
            self._return_weights()

    def report(self) -> str:
        lines = self._calls.lines()
        if self._distance is not None:
            lines.append(f"At first use, a small step differed from ComfyUI's by {self._distance:.1e}")
        if self._runner is not None:
            lines.append(str(surestep.report(self._runner.model)))
        return "\n".join(lines) or "The model has not been used yet. Connect the sampled latents to `after`."

    def _return_weights(self) -> None:
        self._snapshot = None
        if self._runner is not None:
            self._runner.return_weights()

    def _step(self, core: Any, own: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._in_step:
                if self._snapshot is None or not self._snapshot.holds(core, every_weight=True):
                    self._return_weights()
                    self._obstacle = self._prepare(core, own, x)
                    self._snapshot = Snapshot(core, watches_weights=True, processors=[])
                if (reason := self._obstacle) is None and self._runner is not None:
                    result = self._runner(x, *args, **kwargs)
                    self._calls.note("the UNet", None)
                    return result
        except (_Interrupt, surestep.NonFiniteError):
            raise
        except Exception as error:
            reason = reason_for(error)
        self._calls.note("the UNet", reason)
        return own(x, *args, **kwargs)

    def _prepare(self, core: Any, own: Any, x: Tensor) -> str | None:
        """Returns why ComfyUI's code has to run."""
        if not is_core_code(own):
            return "another node has replaced its forward"
        if reason := why_altered(core) or _why_not_resident(core, x):
            return reason
        if (present := (weakref.ref(core), x.dtype, x.device, settings_of(core))) != self._built_for:
            self._built_for = self._runner = self._distance = self._refusal = None
            try:
                self._compare(core, own, x)
            except (_Interrupt, torch.OutOfMemoryError):
                raise  # The next step tries again.
            except Exception as error:
                self._refusal = reason_for(error)
            self._built_for = present
        elif self._runner is not None:
            self._runner.borrow_weights(core)
        return self._refusal

    def _compare(self, core: Any, own: Any, x: Tensor) -> None:
        runner = Runner(core)
        result, reference = (run(**runner.example(x)) for run in (runner, own))
        if not reference.isfinite().all():
            raise UnsupportedError(
                f"its result in {x.dtype} holds NaN, so surestep cannot be compared with it"
            )
        self._runner, self._distance = runner, require_close(distance(result, reference), x.dtype)


def _why_not_resident(core: Any, x: Tensor) -> str | None:
    for weight in core.parameters():
        if weight.device != x.device:
            return "ComfyUI keeps some of its weights off the GPU"
        if weight.dtype != x.dtype and weight.numel() > 1:  # SVD's mixers stay in fp32.
            return f"its weights are stored in {weight.dtype}, and cast to {x.dtype} for each use"
    return None
