"""The paid edition's package. OneDiff's benchmarks test for it by importing it, so the import must fail."""

from surestep_onediff.missing import needs_paid_edition

raise ModuleNotFoundError(needs_paid_edition(f"importing {__name__}"), name=__name__)
