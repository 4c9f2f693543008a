from surestep_onediff.quantization import quantize

__all__ = ["quantize"]
