"""Convolutions in FP8. A picture has one scale for each sample, since a filter sums over its pixels."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops import fp8
from surestep.ops.backend import is_hopper, kernels_for, require
from surestep.ops.fp8 import Narrow
from surestep.ops.norms import Picture, check_finish, dense, finish, group_norm


def narrow_conv(
    x: Narrow,
    weight: Narrow,
    bias: Tensor | None,
    residual: Tensor | None = None,
    share: Tensor | None = None,
    *,
    frames: int | None = None,
) -> Picture:
    """As `conv` with a 3×3 filter or, given `frames`, as `conv_over_frames` with `share` for its scale.

    `weight` has a row for each filter, with the channels last. The frames of a clip have the same scale.
    """
    samples, height, width, depth = x.shape
    channels, taps_wide = len(weight), 1 if frames else 3
    require(weight.shape[1] == 3 * taps_wide * depth, "the convolution has other channels")
    require(not depth % fp8.ALIGNMENT and not channels % fp8.ALIGNMENT, "FP8 does not take these channels")
    require(not samples % frames if frames else share is None, "the batch is not a whole number of clips")
    shape = (samples, height, width, channels)
    check_finish(shape, bias, residual, share)
    # Frames are the rows of a picture whose filter is one pixel wide.
    grid = (samples // frames, frames, height * width, depth) if frames else x.shape
    out = x.new_empty(shape)
    if (kernels := kernels_for(out, bias, residual)) and (not out.is_cuda or is_hopper(out.device)):
        if residual is not None and (residual.data_ptr() % 16 or not residual.is_contiguous()):
            residual = residual.clone(memory_format=torch.contiguous_format)
        operands = x.values.view(grid), x.scales.flatten()[:: frames or 1].contiguous()
        kernels.narrow_conv.conv(*operands, *fp8.buffers_of(weight), dense(bias), out, residual, dense(share))
        return Picture(out)
    filters = weight.widen().view(channels, 3, taps_wide, depth).permute(0, 3, 1, 2)
    result = F.conv2d(x.widen().view(grid).permute(0, 3, 1, 2), filters, padding=(1, taps_wide // 2))
    return finish(out.copy_(result.permute(0, 2, 3, 1).reshape(shape)), bias, residual, share)


@cache
def has_fp8_convolutions(device: torch.device, dtype: torch.dtype) -> bool:
    """For a device that has FP8 products."""
    if device.type == "cuda" and not is_hopper(device):
        return False

    def convolve(drawn: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, gamma = drawn[:1920].view(2, 5, 6, 32), drawn[:4608].view(16, 3, 3, 32), drawn[-32:]
        normed = F.silu(F.group_norm(x.permute(0, 3, 1, 2), 32, gamma, gamma))
        expected = F.conv2d(normed, weight.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)
        x, weight, gamma = (tensor.to(device, dtype) for tensor in (x, weight, gamma))
        hidden = group_norm(Picture(x), gamma, gamma, 32, 1e-5, silu=True, narrows=True)
        return narrow_conv(hidden, fp8.narrow(weight.flatten(1)), None).values, expected

    return fp8.is_sound("convolutions", convolve)
