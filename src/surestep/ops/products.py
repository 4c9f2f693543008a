"""Matrix products over the last dimension. Where a weight may be in FP8, so may the input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops import fp8

_FEWEST_ROWS_AS_CONV = 64


def linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    if type(weight) is fp8.Narrow:
        return fp8.product(x, weight, bias)
    if x.is_cuda or not _is_faster_as_conv(x):
        return F.linear(x, weight, bias)
    picture = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    out = F.conv2d(picture, weight[:, :, None, None], bias)
    return out.permute(0, 2, 3, 1).contiguous().view(*x.shape[:-1], -1)


def linear_into(out: Tensor, x: Any, weight: Any, bias: Tensor | None) -> None:
    """`x` and `out` are [rows, channels]. `out` may be some columns of a wider matrix."""
    if type(weight) is fp8.Narrow:
        fp8.product(x, weight, bias, out)
    elif not x.is_cuda:
        out.copy_(linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)


def linear_gelu(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    """With tanh's approximation, which cuBLAS computes in the product's epilogue."""
    if type(weight) is fp8.Narrow or not x.is_cuda or bias is None or torch.version.hip:
        return F.gelu(linear(x, weight, bias), approximate="tanh")
    rows = x.reshape(-1, x.shape[-1])
    return torch._addmm_activation(bias, rows, weight.t(), use_gelu=True).view(*x.shape[:-1], -1)


def add_linear(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Add `linear(x, weight)` to `total` in place. Both are [rows, channels]."""
    if x.is_cuda or not _is_faster_as_conv(x):
        return total.addmm_(x, weight.t())
    return total.add_(linear(x, weight))


def joined_linear(x: Tensor, joined: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` of pictures, with the channels of `x` followed by those of `joined`."""
    if not x.is_cuda:
        return linear(torch.cat([x, joined], 3), weight, bias)
    first, second = weight.split_with_sizes((x.shape[3], joined.shape[3]), 1)
    return add_linear(linear(x.flatten(0, 2), first, bias), joined.flatten(0, 2), second).view(
        *x.shape[:3], -1
    )


def _is_faster_as_conv(x: Tensor) -> bool:
    """On a CPU, convolutions go to oneDNN and products to MKL, which is half as fast on AMD's processors."""
    is_large = x.numel() >= _FEWEST_ROWS_AS_CONV * x.shape[-1]
    return x.is_cpu and x.dtype == torch.float32 and is_large and torch.backends.mkl.is_available()
