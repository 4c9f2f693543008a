"""Tensor functions, each with a plain PyTorch form and a choice of kernel.

Channels come last: pictures are [samples, height, width, channels], tokens [samples, positions, channels].
The model and the card choose a kernel, never the input's size, so a new size compiles nothing.
"""

from surestep.ops.attend import attention
from surestep.ops.clips import conv_over_clip, pixel_norm
from surestep.ops.convolve import bias_is_free, conv, conv_over_frames
from surestep.ops.fp8 import narrow
from surestep.ops.gating import gate, geglu
from surestep.ops.groups import group_affine, group_norm
from surestep.ops.modulation import modulate, modulation_gradients, unmodulate
from surestep.ops.moments import group_statistics, take_moments
from surestep.ops.narrow_pictures import has_fp8_convolutions, narrow_conv
from surestep.ops.norms import add_biases, add_terms, finish, layer_norm
from surestep.ops.products import add_linear, joined_linear, linear, linear_gelu, linear_into
from surestep.ops.tokens import Norm, Rotation, adaptive_norm, gated_sum, head_norm
from surestep.ops.upsample import upsample_conv
from surestep.ops.values import Narrow, Picture

__all__ = [
    "Narrow",
    "Norm",
    "Picture",
    "Rotation",
    "adaptive_norm",
    "add_biases",
    "add_linear",
    "add_terms",
    "attention",
    "bias_is_free",
    "conv",
    "conv_over_clip",
    "conv_over_frames",
    "finish",
    "gate",
    "gated_sum",
    "geglu",
    "group_affine",
    "group_norm",
    "group_statistics",
    "has_fp8_convolutions",
    "head_norm",
    "joined_linear",
    "layer_norm",
    "linear",
    "linear_gelu",
    "linear_into",
    "modulate",
    "modulation_gradients",
    "narrow",
    "narrow_conv",
    "pixel_norm",
    "take_moments",
    "unmodulate",
    "upsample_conv",
]
