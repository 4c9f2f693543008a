from contextlib import nullcontext
from typing import Any


class TensorInplaceAssign(nullcontext[None]):
    """Has no effect: surestep follows `weight.data = ...` as it is."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
