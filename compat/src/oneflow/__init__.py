"""The few names that OneDiff's scripts take from OneFlow."""

from contextlib import nullcontext
from typing import Any

import surestep_onediff  # noqa: F401  (It checks the install.)
from oneflow import _oneflow_internal, cuda, framework, nn
from surestep_onediff.missing import missing_from_oneflow

__all__ = ["Tensor", "_oneflow_internal", "autocast", "cuda", "framework", "nn"]
# The release that OneDiff 1.2.0 ran on, marked so that a log shows that this is not OneFlow.
__version__ = "0.9.1+surestep"
__getattr__ = missing_from_oneflow(__name__)
# Scripts only pass it on to `NewDefaultSession`.
_oneflow_global_unique_env = None


class Tensor:
    """Nothing is one. einops and others test for it once `oneflow` has been imported."""


class autocast(nullcontext[None]):  # noqa: N801
    """Has no effect: OneFlow's never reached torch's operations either."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
