"""Fast image and video diffusion models that are never silently wrong."""

import importlib
from typing import TYPE_CHECKING, Any

from surestep.errors import NonFiniteError, SurestepError

if TYPE_CHECKING:
    from surestep.runtime.api import Report, accelerate, report, restore
    from surestep.sliced.patches import low_memory

__all__ = ["NonFiniteError", "Report", "SurestepError", "accelerate", "low_memory", "report", "restore"]


def __getattr__(name: str) -> Any:
    # On first use, so that the command line answers without importing torch.
    if name in __all__:
        home = "surestep.sliced.patches" if name == "low_memory" else "surestep.runtime.api"
        return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
