"""Convolutions and norms over clips, which are [clips, frames, height, width, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels, own_matmuls, shape_error
from surestep.ops.norms import check_finish, finish
from surestep.ops.op import op
from surestep.ops.values import FeatureMap, dense

# cuDNN's fast kernels count in 32 bits.
_MAX_ELEMENTS = 2**31 - 1
_MAX_NORM_CHANNELS = 8192
# cuDNN has no kernel for Hopper at Wan's 96 channels, and is faster than ours on wide layers.
_OWN_CHANNELS = range(96, 129, 8)
_TILING, _SMALL_DEPTH_TILING = (16, 16, 128, 64, 8, 4), (16, 16, 128, 32, 8, 6)
_CLIP = (2, 2, 3, 5)


def conv_over_clip(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    frame_stride: int = 1,
) -> FeatureMap:
    """`conv3d(x) + residual`. Frames keep their size, and no frame is added before or after."""
    channels, depth, taps = weight.shape[:3]
    if x.shape[4] != depth or x.shape[1] < taps:
        raise ValueError(
            f"conv_over_clip needs {depth} channels and at least {taps} frames, "
            f"got {x.shape[4]} channels and {x.shape[1]} frames"
        )
    shape = (len(x) * ((x.shape[1] - taps) // frame_stride + 1), *x.shape[2:4], channels)
    check_finish(shape, bias, None if residual is None else residual.flatten(0, 1), None)
    return _conv_over_clip(x, weight, bias, residual, frame_stride)


def _clip_sizes(
    x: Tensor, weight: Tensor, bias: object, residual: object, _: int
) -> dict[str, tuple[int, ...]]:
    """The input has more frames than the output."""
    taps = weight.shape[2]
    return {"x": (2, min(x.shape[1], taps + 1), 3, 5), "residual": _CLIP}


@op(sizes_of=_clip_sizes)
def _conv_over_clip(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, frame_stride: int
) -> FeatureMap:
    out = _torch_conv(x, weight, frame_stride)
    values, moments = finish(out.flatten(0, 1), bias, None if residual is None else residual.flatten(0, 1))
    return FeatureMap(values.view(out.shape), moments)


def _suits_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: int
) -> bool:
    channels, depth, _, high, wide = weight.shape
    if (high, wide, stride) != (3, 3, 1) or channels not in _OWN_CHANNELS or depth % 32:
        return False
    clips = [clip for clip in (x, residual) if clip is not None]
    is_dense = all(map(Tensor.is_contiguous, clips))
    return is_dense and own_matmuls(*clips, weight) and has_kernels(x, weight, bias, residual)


@_conv_over_clip.implementation("the kernel for a clip's convolution", _suits_kernel)
def _triton_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, _: int
) -> FeatureMap:
    (channels, depth, taps), conv = weight.shape[:3], kernels().conv
    out = x.new_empty((len(x), x.shape[1] - taps + 1, *x.shape[2:4], channels))
    tiling = conv.Tiling(*(_SMALL_DEPTH_TILING if depth % 64 else _TILING))
    moments = conv.moments_for(out.flatten(0, 1), channels, tiling)
    filters = weight.permute(0, 2, 3, 4, 1).contiguous()
    for clip, record in enumerate(moments.chunk(len(x))):
        added = None if residual is None else residual[clip]
        conv.conv(x[clip], filters, dense(bias), (1, 1), out[clip], record, tiling, added)
    return FeatureMap(out, kernels().moments.coarsen(moments))


def _torch_conv(x: Tensor, weight: Tensor, frame_stride: int) -> Tensor:
    channels, _, taps, high, wide = weight.shape
    clips, frames, height, width, depth = x.shape
    step = max(1, _MAX_ELEMENTS // (clips * height * width * max(depth, channels)) - taps + 1)
    step = max(1, step // frame_stride) * frame_stride
    pieces = [
        F.conv3d(
            x[:, start : start + step + taps - 1].permute(0, 4, 1, 2, 3),
            weight,
            stride=(frame_stride, 1, 1),
            padding=(0, high // 2, wide // 2),
        ).permute(0, 2, 3, 4, 1)
        for start in range(0, max(1, frames - taps + 1), step)
    ]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).contiguous()


def pixel_norm(x: Tensor, bias: Tensor | None, gamma: Tensor, length: float, silu: bool, out: Tensor) -> None:
    """Scale each pixel of `x + bias` to `length`, multiply by `gamma`, and write it or its SiLU to `out`."""
    channels = x.shape[-1]
    if gamma.shape != (channels,):
        raise shape_error("pixel_norm", "gamma", gamma, (channels,))
    if bias is not None and bias.shape != (channels,):
        raise shape_error("pixel_norm", "bias", bias, (channels,))
    if out.shape != x.shape or not out.is_contiguous():
        raise ValueError(
            f"pixel_norm needs a contiguous out of shape {list(x.shape)}, "
            f"got {list(out.shape)} with strides {out.stride()}"
        )
    _pixel_norm(x, bias, gamma, length, silu, out)


@op(x=_CLIP, out=_CLIP, writes="out")
def _pixel_norm(
    x: Tensor, bias: Tensor | None, gamma: Tensor, length: float, silu: bool, out: Tensor
) -> None:
    dtype = torch.promote_types(x.dtype, torch.float32)
    value = x.to(dtype) if bias is None else x + bias.to(dtype)
    value = F.normalize(value, dim=-1).mul_(gamma.to(dtype) * length)
    out.copy_(F.silu(value, inplace=True) if silu else value)


@_pixel_norm.implementation(
    "the kernel for each pixel's norm",
    lambda x, bias, gamma, length, silu, out: (
        len(gamma) <= _MAX_NORM_CHANNELS and has_kernels(x, bias, gamma, out)
    ),
)
def _triton_pixel_norm(
    x: Tensor, bias: Tensor | None, gamma: Tensor, length: float, silu: bool, out: Tensor
) -> None:
    kernels().pixel_norm.pixel_norm(x.contiguous(), dense(bias), gamma.contiguous(), length, silu, out)
