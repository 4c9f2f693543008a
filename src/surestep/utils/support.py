"""Which releases of torch and diffusers are installed, and whether they are new enough."""

from functools import cache
from importlib import import_module
from typing import Any

from surestep.utils.versions import release_of

OLDEST_TORCH = "2.6"
# Older releases differ outside the blocks, where no probe looks: 0.30 leaves a LoRA's scale off the time
# embedding, and 0.24 orders SVD's temporal context differently. The registry may ask more for a family.
OLDEST_DIFFUSERS = "0.36"
NEWEST_DIFFUSERS = "0.44"


def why_too_old() -> str | None:
    if release_of(version := import_module("torch").__version__) < release_of(OLDEST_TORCH):
        return f"torch {version} is older than {OLDEST_TORCH}"
    return why_diffusers_before(OLDEST_DIFFUSERS)


def has_diffusers(release: str) -> bool:
    """That release or a later one. A development version may lack anything that its own release brings."""
    return _is_at_least(import_module("diffusers").__version__, release)


@cache
def _is_at_least(version: str, release: str) -> bool:
    installed, needed = release_of(version), release_of(release)
    return installed > needed or (installed == needed and ".0.dev" not in version)


def why_diffusers_before(release: str) -> str | None:
    if has_diffusers(release):
        return None
    return f"diffusers {import_module('diffusers').__version__} is older than {release}"


def note_on_newer_diffusers() -> str | None:
    if release_of(version := import_module("diffusers").__version__) <= release_of(NEWEST_DIFFUSERS):
        return None
    return (
        f"diffusers {version} is newer than {NEWEST_DIFFUSERS}, the last release that surestep was tested "
        "with. Each rewrite is still compared with diffusers' block before it is used."
    )


def dtype_keyword(dtype: Any) -> dict[str, Any]:
    """For `from_pretrained`, which loads in fp32 if it is given a name that it does not know."""
    return {"dtype" if has_diffusers("0.40") else "torch_dtype": dtype}
