"""Convolutions and norms over clips, which are [clips, frames, height, width, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import kernels_for, require
from surestep.ops.norms import dense

# cuDNN's fast kernels count in 32 bits.
_MOST_ELEMENTS = 2**31 - 1
_WIDEST_PIXEL = 8192


def conv_over_clip(x: Tensor, weight: Tensor, frame_stride: int = 1) -> Tensor:
    """Without a bias. Frames keep their size, and no frame is added before or after."""
    channels, _, taps, high, wide = weight.shape
    clips, frames, height, width, depth = x.shape
    step = max(1, _MOST_ELEMENTS // (clips * height * width * max(depth, channels)) - taps + 1)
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
    require(gamma.shape == (channels,), "the norm has other channels")
    require(bias is None or bias.shape == (channels,), "the bias does not fit the channels")
    require(out.shape == x.shape and out.is_contiguous(), "the output is amiss")
    if channels <= _WIDEST_PIXEL and (kernels := kernels_for(x, bias, gamma, out)):
        kernels.pixel_norm.pixel_norm(x.contiguous(), dense(bias), gamma.contiguous(), length, silu, out)
        return
    wide = torch.promote_types(x.dtype, torch.float32)
    value = x.to(wide) if bias is None else x + bias.to(wide)
    value = F.normalize(value, dim=-1).mul_(gamma.to(wide) * length)
    out.copy_(F.silu(value, inplace=True) if silu else value)
