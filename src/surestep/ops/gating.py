"""The gated activation of a transformer's feed-forward."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import kernels_for, own_products, require
from surestep.ops.fp8 import Narrow, narrow
from surestep.ops.products import linear


def geglu(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    """`gate(linear(x))`, for `x` of [rows, channels]."""
    outputs, depth = weight.shape
    if bias is None or depth % 8 or outputs % 16:
        return gate(linear(x, weight, bias))
    require(x.shape[1:] == (depth,) and bias.shape == (outputs,), "the projection has other channels")
    if type(weight) is Narrow:
        x = x if type(x) is Narrow else narrow(x)
        if (kernels := kernels_for(bias)) and own_products(bias, x.values, weight.values):
            return kernels.geglu.geglu(x.values, weight.values, bias.contiguous(), x.scales, weight.scales)
    elif kernels := kernels_for(x, weight, bias):
        x, weight = x.contiguous(), weight.contiguous()
        if own_products(x, weight):
            return kernels.geglu.geglu(x, weight, bias.contiguous())
    return gate(linear(x, weight, bias))


def gate(x: Tensor) -> Tensor:
    """The first half of the channels, times the GELU of the second."""
    require(x.shape[-1] % 2 == 0, "the channels do not split in two")
    if kernels := kernels_for(x):
        return kernels.geglu.gate(x.contiguous().view(-1, x.shape[-1])).view(*x.shape[:-1], -1)
    value, opening = x.chunk(2, dim=-1)
    return F.gelu(opening).mul_(value)
