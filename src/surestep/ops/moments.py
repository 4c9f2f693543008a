"""GroupNorm's statistics, of images too large to upcast at once. `kernels.moments` has their layout."""

import torch
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels
from surestep.ops.forms import IMAGE
from surestep.ops.op import op
from surestep.ops.values import FeatureMap

# The most elements of which a reference holds an fp32 copy.
UPCAST_AT_ONCE = 2**23


def take_moments(x: Tensor) -> Tensor:
    """Those of several bands of an image, joined along the second axis, are the image's."""
    return _with_moments(x).moments


@op(x=IMAGE)
def _with_moments(x: Tensor) -> FeatureMap:
    samples, _, width, channels = x.shape
    bands = x.split(max(1, UPCAST_AT_ONCE // (samples * width * channels)), 1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    # As wide as the kernels' moments, since a kernel may read these.
    moments = x.new_zeros((samples, len(bands), channels + 4, 2), dtype=dtype)
    for band, record in zip(bands, moments.unbind(1), strict=True):
        mean = band.mean((1, 2), keepdim=True, dtype=dtype)
        record[:, :channels, 0] = mean.flatten(1)
        record[:, :channels, 1] = (band - mean).square_().sum((1, 2))
        record[:, channels, 0] = band.shape[1] * width
    return FeatureMap(x, moments)


@_with_moments.implementation("the kernel for GroupNorm's statistics", has_kernels)
def _triton_moments(x: Tensor) -> FeatureMap:
    return FeatureMap(x, kernels().moments.coarsen(kernels().moments.take_moments(x.contiguous())))


def moments_on_cpu(x: Tensor) -> Tensor:
    """For a check, which would otherwise compile kernels that the model may never need."""
    return _with_moments.reference(x.float().cpu()).moments


def channel_statistics(x: FeatureMap) -> Tensor:
    """Each channel's mean and deviation, on the CPU. They come from the moments where there are any."""
    values = x.values.cpu().float().flatten(0, -4)
    moments = moments_on_cpu(values) if x.moments is None else x.moments.cpu()
    mean, variance = group_statistics(moments, values.shape[3], values.shape[3])
    return torch.stack([mean, variance.sqrt()])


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
    weights = counts / (counts.sum(1, keepdim=True) * (channels // groups))
    mean = (means * weights).sum((1, 3), keepdim=True)
    variance = ((squares / counts + (means - mean).square()) * weights).sum((1, 3))
    return mean.view(runs, groups), variance
