"""Pickles up to format 4 name this path."""

from surestep.weights.quantize import _give_original

__all__ = ["_give_original"]
