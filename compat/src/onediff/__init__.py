"""OneDiff's names, on surestep."""

from typing import NoReturn

import surestep_onediff  # noqa: F401  (It checks the install.)

# Scripts compare it with OneDiff's releases, so it is that of the one whose names we have.
version_tuple = (1, 2, 0)
__version__ = ".".join(map(str, version_tuple))


def __getattr__(name: str) -> NoReturn:
    # `from onediff import ...` would replace an AttributeError's message with its own.
    if name.startswith("OneFlow") and name.endswith("Pipeline"):
        raise ImportError(
            f"{name} ran on OneFlow's own tensors, and OneDiff {__version__} no longer has it either. "
            f"Load diffusers' {name.removeprefix('OneFlow')} and pass it to onediffx.compile_pipe"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
