"""The few names that OneDiff's scripts take from OneFlow."""

from contextlib import nullcontext
from typing import Any

import surestep_onediff  # noqa: F401  (It checks the install.)
from oneflow import _oneflow_internal

__all__ = ["Tensor", "_oneflow_internal", "autocast"]


class Tensor:
    """Nothing is one. einops and others test for it once `oneflow` has been imported."""


class autocast(nullcontext[None]):  # noqa: N801
    """Has no effect: OneFlow's never reached torch's operations either."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
