"""Names that can be imported, since scripts do that whether or not they use them, but not called."""

from collections.abc import Callable
from typing import Any, NoReturn

from surestep import SurestepError


def needs_paid_edition(name: str) -> str:
    return (
        f"{name} needs OneDiff's paid edition, which surestep-onediff does not provide. To quantize, load "
        "the unquantized model and call surestep.accelerate(pipe, fp8=True)"
    )


def paid_edition_function(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise SurestepError(needs_paid_edition(name))

    return refuse
