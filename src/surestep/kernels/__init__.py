"""Triton kernels and their launchers. They trust their arguments: `ops` checks shapes and layouts."""

from surestep.kernels import (
    adaptive_norm,
    attention,
    compiling,
    conv,
    geglu,
    group_norm,
    head_norm,
    layer_norm,
    modulation,
    moments,
    narrow_conv,
    narrowing,
    pixel_norm,
    small_norm,
    softmax,
    upsample,
)

__all__ = [
    "adaptive_norm",
    "attention",
    "compiling",
    "conv",
    "geglu",
    "group_norm",
    "head_norm",
    "layer_norm",
    "modulation",
    "moments",
    "narrow_conv",
    "narrowing",
    "pixel_norm",
    "small_norm",
    "softmax",
    "upsample",
]
