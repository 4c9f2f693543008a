"""Scripts import it for the OneFlow classes that they pass to `transform.register`, which never run here."""

from oneflow.nn import functional
from surestep_onediff.missing import missing_from_oneflow

__all__ = ["functional"]
__getattr__ = missing_from_oneflow(__name__)
