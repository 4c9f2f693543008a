"""A package, so that it outranks real OneDiff's module if that is installed later, and the mix is noticed."""

from surestep_onediff.deployable import DeployableModule

__all__ = ["DeployableModule"]
