"""Tensor functions, each with a PyTorch reference and a choice of kernel.

Channels come last: images are [samples, height, width, channels], tokens [samples, positions, channels].
No size is compiled into a kernel. docs/design.md names the few kernels that a size can choose.
"""

from surestep.ops.adaptive_norm import Norm, Rope, adaptive_norm, gated_sum, head_norm
from surestep.ops.attention import attention
from surestep.ops.blend import blend
from surestep.ops.clips import conv_over_clip, pixel_norm, pixel_norm_gradients
from surestep.ops.conv import bias_is_free, conv, conv_over_frames
from surestep.ops.fp8_conv import fp8_conv, has_fp8_convolutions
from surestep.ops.fp16_conv import Gained, fp16_conv, fp16_gains
from surestep.ops.gating import gate, geglu
from surestep.ops.groups import group_affine, group_norm
from surestep.ops.linear import add_linear, joined_linear, linear, linear_gelu, linear_into
from surestep.ops.masked_attention import masked_attention
from surestep.ops.modulation import modulate, modulation_gradients, unmodulate
from surestep.ops.moments import group_statistics, take_moments
from surestep.ops.norms import add_biases, add_terms, finish, layer_norm
from surestep.ops.quantizing import quantize
from surestep.ops.rms_norm import adaptive_rms_norm
from surestep.ops.swiglu import swiglu
from surestep.ops.thin_conv import thin_conv
from surestep.ops.upsample import upsample_conv
from surestep.ops.values import FP8, INT8, FeatureMap, Format, Quantized, empty_tokens

__all__ = [
    "FP8",
    "INT8",
    "FeatureMap",
    "Format",
    "Gained",
    "Norm",
    "Quantized",
    "Rope",
    "adaptive_norm",
    "adaptive_rms_norm",
    "add_biases",
    "add_linear",
    "add_terms",
    "attention",
    "bias_is_free",
    "blend",
    "conv",
    "conv_over_clip",
    "conv_over_frames",
    "empty_tokens",
    "finish",
    "fp8_conv",
    "fp16_conv",
    "fp16_gains",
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
    "masked_attention",
    "modulate",
    "modulation_gradients",
    "pixel_norm",
    "pixel_norm_gradients",
    "quantize",
    "swiglu",
    "take_moments",
    "thin_conv",
    "unmodulate",
    "upsample_conv",
]
