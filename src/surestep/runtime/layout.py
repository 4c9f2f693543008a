"""Pickles up to format 4 name this path."""

from surestep.weights.layout import _make_contiguous

__all__ = ["_make_contiguous"]
