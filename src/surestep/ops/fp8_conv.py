"""Convolutions in FP8. An image has one scale for each sample, since a filter sums over its pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, is_hopper, kernels, shape_error
from surestep.ops.forms import FRAMES, IMAGE, SAMPLES
from surestep.ops.norms import check_finish, finish
from surestep.ops.op import failures, op
from surestep.ops.values import FP8, FeatureMap, Quantized, buffers_of, dense

_KERNEL = "the kernel for a convolution in FP8"


def fp8_conv(
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
    residual: Tensor | None = None,
    frame_scale: Tensor | None = None,
    *,
    frames: int | None = None,
) -> FeatureMap:
    """As `conv` with a 3×3 filter or, given `frames`, as `conv_over_frames` with `frame_scale` for its scale.

    `weight` has a row for each filter, with the channels last. The frames of a clip have the same scale.
    """
    samples, height, width, depth = x.shape
    channels, taps_wide = len(weight), 1 if frames else 3
    if weight.shape[1] != 3 * taps_wide * depth:
        raise shape_error("fp8_conv", "weight", weight.values, (channels, 3 * taps_wide * depth))
    if depth % FP8.alignment or channels % FP8.alignment:
        raise ValueError(
            f"fp8_conv needs channels divisible by {FP8.alignment}, got {depth} in and {channels} out"
        )
    if frames and samples % frames:
        raise ValueError(f"fp8_conv needs a batch divisible by frames={frames}, got {samples}")
    if not frames and frame_scale is not None:
        raise ValueError("fp8_conv got frame_scale without frames; pass both or neither")
    check_finish((samples, height, width, channels), bias, residual, frame_scale)
    return _fp8_conv(x, weight, bias, residual, frame_scale, frames)


@op(x=IMAGE, residual=IMAGE, frame_scale=(SAMPLES,), frames=FRAMES)
def _fp8_conv(
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
    residual: Tensor | None,
    frame_scale: Tensor | None,
    frames: int | None,
) -> FeatureMap:
    filters = weight.dequantize().view(len(weight), 3, -1, x.shape[3]).permute(0, 3, 1, 2)
    grid = _as_grid(x.dequantize(), frames).permute(0, 3, 1, 2)
    result = F.conv2d(grid, filters, padding=(1, 0 if frames else 1)).permute(0, 2, 3, 1)
    return finish(result.contiguous().view(*x.shape[:3], -1), bias, residual, frame_scale)


def _suits_kernel(
    x: Quantized, weight: Quantized, bias: Tensor | None, residual: Tensor | None, *_: object
) -> bool:
    return has_fp8_convolutions(x.values.device) and has_kernels(x.new_empty((1,)), bias, residual)


@_fp8_conv.implementation(_KERNEL, _suits_kernel)
def _triton_conv(
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
    residual: Tensor | None,
    frame_scale: Tensor | None,
    frames: int | None,
) -> FeatureMap:
    if residual is not None and (residual.data_ptr() % 16 or not residual.is_contiguous()):
        residual = residual.clone(memory_format=torch.contiguous_format)
    out = x.new_empty((*x.shape[:3], len(weight)))
    operands = _as_grid(x.values, frames), x.scales.flatten()[:: frames or 1].contiguous()
    kernels().fp8_conv.conv(*operands, *buffers_of(weight), dense(bias), out, residual, dense(frame_scale))
    return FeatureMap(out)


def has_fp8_convolutions(device: torch.device) -> bool:
    """For a device that has FP8 matmuls."""
    return (device.type != "cuda" or is_hopper(device)) and (_KERNEL, device) not in failures


def _as_grid(x: Tensor, frames: int | None) -> Tensor:
    """Frames are the rows of an image whose filter is one pixel wide."""
    return x.view(len(x) // frames, frames, -1, x.shape[3]) if frames else x
