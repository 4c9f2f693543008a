"""Can be imported for the same reason as `oneflow.nn`."""

from surestep_onediff import missing as _missing

__getattr__ = _missing.missing_from_oneflow(__name__)
