from surestep_onediff.options import OneflowCompileOptions

__all__ = ["OneflowCompileOptions"]
