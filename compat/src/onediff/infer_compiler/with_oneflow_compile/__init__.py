"""OneDiff 0.12's. A package for the same reason as `backends.deployable_module`."""

from surestep_onediff.deployable import DeployableModule, oneflow_compile

__all__ = ["DeployableModule", "oneflow_compile"]
