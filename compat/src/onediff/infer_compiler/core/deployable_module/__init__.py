"""OneDiff 1.0's. A package for the same reason as `backends.deployable_module`."""

from surestep_onediff.deployable import DeployableModule

__all__ = ["DeployableModule"]
