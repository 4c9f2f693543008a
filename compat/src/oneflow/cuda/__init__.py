"""torch holds the GPU's memory and streams here, so these are torch's functions."""

from torch.cuda import empty_cache, synchronize

from surestep_onediff.missing import missing_from_oneflow

__all__ = ["empty_cache", "synchronize"]
__getattr__ = missing_from_oneflow(__name__)
