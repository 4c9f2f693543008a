"""Triton kernels and their launchers. They trust their arguments: `ops` checks shapes and layouts."""

from surestep.kernels import (
    attention,
    compiling,
    conv,
    geglu,
    group_norm,
    layer_norm,
    modulation,
    moments,
    small_norm,
    softmax,
    upsample,
)

__all__ = [
    "attention",
    "compiling",
    "conv",
    "geglu",
    "group_norm",
    "layer_norm",
    "modulation",
    "moments",
    "small_norm",
    "softmax",
    "upsample",
]
