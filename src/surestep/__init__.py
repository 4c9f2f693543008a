"""Fast image and video diffusion models that are never silently wrong."""

from surestep.errors import NonFiniteError, SurestepError

__all__ = ["NonFiniteError", "SurestepError"]
