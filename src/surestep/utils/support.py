"""Whether the installed torch and diffusers are ones that the rewrites were written for."""

from functools import cache
from importlib import import_module

from surestep.errors import SurestepError
from surestep.utils.versions import release_of

# Older releases differ outside the blocks, where no probe looks: 0.30 leaves a LoRA's scale off the time
# embedding, and 0.24 orders SVD's temporal context differently.
_OLDEST = {"torch": (2, 6), "diffusers": (0, 43)}


@cache
def why_unsupported() -> str | None:
    for package, oldest in _OLDEST.items():
        version = import_module(package).__version__
        if release_of(version) < oldest:
            return f"{package} {version} is older than {'.'.join(map(str, oldest))}"
    if missing := import_module("surestep.utils.torch_private").missing():
        return f"this release of torch lacks something that it needs ({', '.join(missing)})"
    return None


def require_support(feature: str) -> None:
    if reason := why_unsupported():
        raise SurestepError(f"{feature} cannot run, since {reason}")
