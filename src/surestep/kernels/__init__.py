"""Triton kernels and their launchers. They trust their arguments: `ops` checks shapes and layouts."""

from surestep.kernels import (
    adaptive_norm,
    attention,
    compiling,
    conv,
    fp8_conv,
    geglu,
    group_norm,
    head_norm,
    layer_norm,
    modulation,
    moments,
    pixel_norm,
    quantize,
    small_norm,
    softmax,
    upsample,
)

__all__ = [
    "adaptive_norm",
    "attention",
    "compiling",
    "conv",
    "fp8_conv",
    "geglu",
    "group_norm",
    "head_norm",
    "layer_norm",
    "modulation",
    "moments",
    "pixel_norm",
    "quantize",
    "small_norm",
    "softmax",
    "upsample",
]
