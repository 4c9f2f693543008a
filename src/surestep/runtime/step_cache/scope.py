"""State that lasts for one generation, however that ends."""

import sys
import traceback
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from surestep.utils.context import set_to

_NAME = "<surestep>"
_explicit: ContextVar[dict[Any, Any] | None] = ContextVar("surestep_generation", default=None)


def generation() -> AbstractContextManager[None]:
    """Marks one generation, for a sampling loop that is not a diffusers pipeline."""
    return set_to(_explicit, {})


def state() -> dict[Any, Any] | None:
    """None outside `generation` and outside a pipeline's call.

    A pipeline's lies among its call's local variables. So it needs no patch on the pipeline, serves any
    pipeline that shares the model, and no later call and no other thread can reach it.
    """
    if (explicit := _explicit.get()) is not None:
        return explicit
    variables = _pipeline_variables()
    return None if variables is None else variables.setdefault(_NAME, {})


def pipeline_steps() -> int | None:
    """How many steps the running pipeline takes. Image-to-image skips its scheduler's first ones."""
    scheduler = getattr((_pipeline_variables() or {}).get("self"), "scheduler", None)
    if (timesteps := getattr(scheduler, "timesteps", None)) is None:
        return None
    return len(timesteps) - (getattr(scheduler, "begin_index", None) or 0)


def _pipeline_variables() -> Any:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "__call__":
            variables = frame.f_locals
            if hasattr(type(variables.get("self")), "components"):
                return variables
    return None
