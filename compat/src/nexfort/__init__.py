"""The few names that OneDiff's scripts take from nexfort."""

import surestep_onediff  # noqa: F401  (It checks the install.)
