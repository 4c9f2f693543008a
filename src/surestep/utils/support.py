"""Whether the installed torch and diffusers are new enough."""

from importlib import import_module

from surestep.utils.versions import release_of

# Older releases differ outside the blocks, where no probe looks: 0.30 leaves a LoRA's scale off the time
# embedding, and 0.24 orders SVD's temporal context differently.
_OLDEST = {"torch": (2, 6), "diffusers": (0, 43)}


def why_too_old() -> str | None:
    for package, oldest in _OLDEST.items():
        version = import_module(package).__version__
        if release_of(version) < oldest:
            return f"{package} {version} is older than {'.'.join(map(str, oldest))}"
    return None
