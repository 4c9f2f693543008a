"""Names that can be imported, since scripts do that whether or not they use them, but not called."""

from collections.abc import Callable
from typing import Any, NoReturn

from surestep import SurestepError


def quantising(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise SurestepError(f"surestep has no {name}. Its counterpart is surestep.accelerate(pipe, fp8=True)")

    return refuse
