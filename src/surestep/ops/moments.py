"""GroupNorm's statistics, of pictures too large to widen at once. `kernels.moments` has their layout."""

import torch
from torch import Tensor

from surestep.ops.backend import kernels_for

# The most elements of which a PyTorch form holds an fp32 copy.
WIDENED_AT_ONCE = 2**23


def take_moments(x: Tensor) -> Tensor:
    """Those of several bands of a picture, joined along the second axis, are the picture's."""
    if kernels := kernels_for(x):
        return kernels.moments.coarsen(kernels.moments.take_moments(x.contiguous()))
    samples, _, width, channels = x.shape
    bands = x.split(max(1, WIDENED_AT_ONCE // (samples * width * channels)), 1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    moments = x.new_zeros((samples, len(bands), channels + 1, 2), dtype=dtype)
    for band, record in zip(bands, moments.unbind(1), strict=True):
        mean = band.mean((1, 2), keepdim=True, dtype=dtype)
        record[:, :channels, 0] = mean.flatten(1)
        record[:, :channels, 1] = (band - mean).square_().sum((1, 2))
        record[:, channels, 0] = band.shape[1] * width
    return moments


def group_statistics(
    moments: Tensor, channels: int, groups: int, bias: Tensor | None = None, frames: int = 1
) -> tuple[Tensor, Tensor]:
    """The mean and variance of `x + bias` in each run of `frames` samples: [runs, groups] each."""
    means, squares = moments[:, :, :channels].unbind(3)
    if bias is not None:
        means = means + bias.view(-1, 1, channels)
    runs = len(moments) // frames
    means, squares = (values.reshape(runs, -1, groups, channels // groups) for values in (means, squares))
    counts = moments[:, :, channels, 0].reshape(runs, -1, 1, 1)
    shares = counts / (counts.sum(1, keepdim=True) * (channels // groups))
    mean = (means * shares).sum((1, 3), keepdim=True)
    variance = ((squares / counts + (means - mean).square()) * shares).sum((1, 3))
    return mean.view(runs, groups), variance
