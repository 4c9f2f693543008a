"""The errors for what surestep-onediff cannot provide, each of which names its cause."""

from collections.abc import Callable
from typing import Any, NoReturn

from surestep import SurestepError


def needs_paid_edition(name: str) -> str:
    return (
        f"{name} needs OneDiff's paid edition, which surestep-onediff does not provide. To quantize, load "
        "the unquantized model and call surestep.accelerate(pipe, fp8=True)"
    )


def paid_edition_function(name: str) -> Callable[..., NoReturn]:
    """Scripts import these whether or not they use them, so only a call fails."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise SurestepError(needs_paid_edition(name))

    return refuse


def missing_from_oneflow(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It raises `AttributeError`, so that `hasattr` still works."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module}.{name} is missing: this oneflow comes from surestep-onediff, and is not the OneFlow "
            "tensor library. Use torch for tensors, dtypes and layers"
        )

    return refuse
