"""Pickles up to format 4 name this path."""

from surestep.runtime.postprocess import Postprocess

__all__ = ["Postprocess"]
