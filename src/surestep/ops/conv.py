"""Convolutions over images and over frames. Weights have PyTorch's shapes, in any layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import HALVES, are_images_small, has_kernels, has_tma, kernels, own_matmuls
from surestep.ops.forms import FRAMES, IMAGE, SAMPLES
from surestep.ops.norms import check_finish, finish
from surestep.ops.op import op
from surestep.ops.values import FeatureMap, dense

Pair = tuple[int, ...]
# Our kernel wins where saving passes over the image matters most. cuDNN is faster on wider layers.
_MAX_IMAGE_CHANNELS, _MAX_CLIP_CHANNELS = 512, 1024
# As at the innermost level of SD 1.5.
_FEW_PIXELS, WIDE_CHANNELS = 128, 1024
# Enough for a tile on each SM, at 256 channels.
_MANY_PIXELS = 2**14
IMAGE_TILING = (16, 16, 128, 64, 8, 4)
_THIN_CLIP_TILING, _CLIP_TILING = (1, 128, 128, 64, 4, 3), (1, 256, 128, 64, 8, 4)
RACE_IMAGE = (2, 192, 192, 256)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair = (1, 1),
    padding: Pair = (1, 1),
    residual: Tensor | None = None,
) -> FeatureMap:
    """`conv2d(x) + residual`."""
    return _conv(x, weight, bias, stride, padding, residual)


@op(x=IMAGE, residual=IMAGE)
def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, residual: Tensor | None
) -> FeatureMap:
    if bias_is_free(x) or weight.shape[0] % 8:  # Such few channels are a model's output: no norm follows.
        return finish(torch_conv(x, weight, bias, stride, padding), None, residual)
    if _has_few_pixels(x, weight, stride, padding):
        return finish(F.linear(im2col(x), weight.permute(0, 2, 3, 1).flatten(1)), bias, residual)
    return finish(torch_conv(x, weight, None, stride, padding), bias, residual)


def _suits_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, residual: Tensor | None
) -> bool:
    is_usual = suits_images(x, weight) and (weight.shape[2:], stride, padding) == ((3, 3), (1, 1), (1, 1))
    return is_usual and has_conv_kernel(x, weight, bias, residual)


@_conv.implementation(
    "the kernel for an image's convolution",
    _suits_kernel,
    race_on=lambda noise: (
        noise(*RACE_IMAGE),
        noise(256, 3, 3, 256).movedim(3, 1),
        noise(256),
        (1, 1),
        (1, 1),
        noise(*RACE_IMAGE),
    ),
)
def _triton_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, residual: Tensor | None
) -> FeatureMap:
    out, moments = _launch(x, weight, bias, padding, IMAGE_TILING, residual, None)
    return with_moments(out, moments)


def with_moments(out: Tensor, moments: Tensor) -> FeatureMap:
    """Our convolution's result. Small images have too few tiles to pay for a launch that coarsens them."""
    return FeatureMap(out, moments if are_images_small() else kernels().moments.coarsen(moments))


def _has_few_pixels(x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> bool:
    """Reading the weight then takes longest, and cuDNN leaves that to fewer SMs than cuBLAS does."""
    if x.shape[:3].numel() > _FEW_PIXELS or min(weight.shape[:2]) < WIDE_CHANNELS:
        return False
    is_usual = (weight.shape[1:], stride, padding) == ((x.shape[3], 3, 3), (1, 1), (1, 1))
    return is_usual and x.dtype in HALVES and has_tma(x.device) and has_kernels(x, weight)


@op(x=IMAGE)
def im2col(x: Tensor) -> Tensor:
    """Each pixel's 3×3 neighbours, side by side."""
    padded, (height, width) = F.pad(x, (0, 0, 1, 1, 1, 1)), x.shape[1:3]
    return torch.cat([padded[:, y : y + height, x_ : x_ + width] for y in range(3) for x_ in range(3)], 3)


@im2col.implementation("the kernel for a convolution of few pixels", has_kernels)
def _triton_im2col(x: Tensor) -> Tensor:
    return kernels().im2col.im2col(x.contiguous())


def bias_is_free(x: Tensor) -> bool:
    """Whether PyTorch adds a bias within the convolution. After cuDNN it takes a pass of its own."""
    return not x.is_cuda and not has_kernels(x)


def conv_over_frames(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    frames: int,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> FeatureMap:
    """`conv3d(x) × scale + residual` for a (3, 1, 1) filter, over each run of `frames` samples."""
    check_finish((*x.shape[:3], weight.shape[0]), bias, residual, scale)
    return _conv_over_frames(x, weight.squeeze(4), bias, frames, residual, scale)


@op(x=IMAGE, frames=FRAMES, residual=IMAGE, scale=(SAMPLES,))
def _conv_over_frames(
    x: Tensor, weight: Tensor, bias: Tensor | None, frames: int, residual: Tensor | None, scale: Tensor | None
) -> FeatureMap:
    out = torch_conv(_frames_as_rows(x, frames), weight, None, (1, 1), (1, 0))
    return finish(out.view(*x.shape[:3], -1), bias, residual, scale)


@_conv_over_frames.implementation(
    "the kernel for a convolution over frames",
    lambda x, weight, bias, frames, residual, scale: (
        weight.shape[0] <= _MAX_CLIP_CHANNELS and has_conv_kernel(x, weight, bias, residual)
    ),
    race_on=lambda noise: (
        noise(8, 96, 96, 256),
        noise(256, 3, 1, 256).movedim(3, 1),
        noise(256),
        8,
        noise(8, 96, 96, 256),
        None,
    ),
)
def _triton_conv_over_frames(
    x: Tensor, weight: Tensor, bias: Tensor | None, frames: int, residual: Tensor | None, scale: Tensor | None
) -> FeatureMap:
    tiling = _THIN_CLIP_TILING if weight.shape[0] <= 128 else _CLIP_TILING
    added = None if residual is None else _frames_as_rows(residual, frames)
    out, moments = _launch(_frames_as_rows(x, frames), weight, bias, (1, 0), tiling, added, dense(scale))
    moments = kernels().moments.coarsen(moments.view(len(x), -1, *moments.shape[2:]))
    return FeatureMap(out.view(*x.shape[:3], -1), moments)


def suits_images(x: Tensor, weight: Tensor) -> bool:
    # Small images are sure to fill our tiles only at their outermost level, which is the thinnest.
    fills_tiles = min(x.shape[1:3]) >= IMAGE_TILING[0] and x.shape[:3].numel() >= _MANY_PIXELS
    most = 128 if are_images_small() and not fills_tiles else _MAX_IMAGE_CHANNELS
    return weight.shape[0] % 128 == 0 and weight.shape[0] <= most and weight.shape[1] % 64 == 0


def has_conv_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    """For a convolution that keeps the size. Shapes that would take the kernel out of bounds raise."""
    if x.shape[3] != weight.shape[1]:
        raise ValueError(f"the convolution needs {weight.shape[1]} input channels, got {x.shape[3]}")
    check_finish((*x.shape[:3], weight.shape[0]), bias, residual, None)
    images = (x,) if residual is None else (x, residual)
    if weight.shape[0] % 8 or x.shape[3] % 8 or not all(image.is_contiguous() for image in images):
        return False
    return own_matmuls(*images, weight) and has_kernels(x, weight, bias, residual)


def tiling_for(x: Tensor, tile_shape: tuple[int, ...]) -> Any:
    tiling = kernels().conv.Tiling(*tile_shape)
    return tiling if has_tma(x.device) else kernels().conv.without_tma(tiling, x.device)


def torch_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, padding).permute(0, 2, 3, 1).contiguous()


def _frames_as_rows(x: Tensor, frames: int) -> Tensor:
    return x.reshape(len(x) // frames, frames, -1, x.shape[3])


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Pair,
    tile_shape: tuple[int, ...],
    residual: Tensor | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    kernel = kernels().conv
    tiling = tiling_for(x, tile_shape)
    out = x.new_empty((*x.shape[:3], weight.shape[0]))
    moments = kernel.moments_for(x, weight.shape[0], tiling)
    filters = weight.permute(0, 2, 3, 1).contiguous()
    kernel.conv(x, filters, dense(bias), padding, out, moments, tiling, residual, scale)
    return out, moments
