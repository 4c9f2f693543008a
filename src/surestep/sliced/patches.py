"""Pickles up to format 4 name this path."""

from surestep.recompute.patches import SlicedMethod

__all__ = ["SlicedMethod"]
