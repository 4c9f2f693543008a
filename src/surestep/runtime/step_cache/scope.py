"""State that lasts for one call of a pipeline, however that call ends."""

import sys
import traceback
from typing import Any

_NAME = "<surestep>"


def state() -> dict[Any, Any] | None:
    """None outside a pipeline's call.

    It lies among that call's local variables. So it needs no patch on the pipeline, serves any pipeline that
    shares the model, and no later call and no other thread can reach it.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "__call__":
            variables = frame.f_locals
            if hasattr(type(variables.get("self")), "components"):
                return variables.setdefault(_NAME, {})
    return None
