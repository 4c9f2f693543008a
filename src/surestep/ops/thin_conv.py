"""The convolution that ends a video decoder, from a clip to a few channels."""

import torch
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels, shape_error
from surestep.ops.clips import conv_over_clip
from surestep.ops.op import op

_MAX_CHANNELS, _DEPTH_STEP = 3, 32


def thin_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As `conv_over_clip`, but the result is a contiguous [clips, channels, frames, height, width]."""
    if weight.dim() != 5 or (weight.shape[1], *weight.shape[3:]) != (x.shape[4], 3, 3):
        raise shape_error("thin_conv", "weight", weight, (len(weight), x.shape[4], *weight.shape[2:3], 3, 3))
    if x.shape[1] < weight.shape[2]:
        raise ValueError(f"thin_conv needs at least {weight.shape[2]} frames, got {x.shape[1]}")
    if bias.shape != weight.shape[:1]:
        raise shape_error("thin_conv", "bias", bias, weight.shape[:1])
    return _thin_conv(x, weight, bias)


@op(sizes_of=lambda x, weight, bias: {"x": (2, min(x.shape[1], weight.shape[2] + 1), 3, 5)})
def _thin_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = conv_over_clip(x, weight).values.permute(0, 4, 1, 2, 3)
    return torch.add(out, bias.view(-1, 1, 1, 1), out=out.new_empty(out.shape))


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    return len(weight) <= _MAX_CHANNELS and x.shape[4] % _DEPTH_STEP == 0 and has_kernels(x, weight, bias)


@_thin_conv.implementation("the kernels for a convolution to a few channels", _suits_kernel)
def _triton_thin_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = x.new_empty((len(x), len(weight), x.shape[1] - weight.shape[2] + 1, *x.shape[2:4]))
    filters = weight.permute(0, 3, 4, 2, 1).contiguous()
    kernels().thin_conv.thin_conv(x.contiguous(), filters, bias.contiguous(), out)
    return out
