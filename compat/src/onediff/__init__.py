"""OneDiff's names, on surestep."""

import surestep_onediff  # noqa: F401  (It checks the install.)

# Scripts compare it with OneDiff's releases, so it is that of the one whose names we have.
version_tuple = (1, 2, 0)
__version__ = ".".join(map(str, version_tuple))
