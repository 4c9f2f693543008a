"""Fast image and video diffusion models that are never silently wrong."""

import importlib
from typing import TYPE_CHECKING, Any

from surestep.errors import NonFiniteError, SurestepError

if TYPE_CHECKING:
    from surestep import lora
    from surestep.recompute.api import low_memory
    from surestep.runtime.api import Report, accelerate, report, restore
    from surestep.tuning.api import tune
    from surestep.warmup.api import load_warmup, save_warmup

__all__ = [
    "NonFiniteError",
    "Report",
    "SurestepError",
    "accelerate",
    "load_warmup",
    "lora",
    "low_memory",
    "report",
    "restore",
    "save_warmup",
    "tune",
]
_HOMES = {"low_memory": "recompute", "load_warmup": "warmup", "save_warmup": "warmup", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line answers without importing torch.
    if name == "lora":
        return importlib.import_module("surestep.lora")
    if name in __all__:
        return getattr(importlib.import_module(f"surestep.{_HOMES.get(name, 'runtime')}.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
