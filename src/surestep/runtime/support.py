"""Whether surestep can run at all. What only one model family needs disables only that family."""

from functools import cache
from importlib import import_module

from surestep.errors import SurestepError, one_line
from surestep.utils.support import why_too_old


@cache
def why_unsupported() -> str | None:
    if reason := why_too_old():
        return reason
    if missing := import_module("surestep.utils.torch_private").missing():
        return f"this release of torch lacks something that it needs ({', '.join(missing)})"
    try:
        import_module("surestep.runtime.attachment")
    except ImportError as error:
        return f"this release of diffusers lacks something that it needs ({one_line(error)})"
    return None


def require_support(feature: str) -> None:
    if reason := why_unsupported():
        raise SurestepError(f"{feature} cannot run, since {reason}")
