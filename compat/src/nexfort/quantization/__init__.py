from surestep_onediff.quantising import quantize

__all__ = ["quantize"]
