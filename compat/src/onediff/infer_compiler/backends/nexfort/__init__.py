from surestep_onediff.deployable import fallback_to_eager

__all__ = ["fallback_to_eager"]
