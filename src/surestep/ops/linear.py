"""Matmuls over the last dimension. Where a weight may be quantized, so may the input.

The ops here call cuBLAS in ways that diffusers' own code does not.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops import fp8, int8
from surestep.ops.backend import DTYPES
from surestep.ops.forms import MATMUL
from surestep.ops.op import op
from surestep.ops.values import INT8, Quantized
from surestep.utils import torch_private

_MIN_ROWS_AS_CONV = 64


def linear(x: Any, weight: Any, bias: Tensor | None = None, *, few_rows: bool = False) -> Tensor:
    """`few_rows` says that `x` has a row for each sample, and not for each token. It only picks a kernel."""
    if type(weight) is Quantized:
        if weight.format is INT8:
            return int8.matmul(x, weight, bias, few_rows=few_rows)
        return fp8.matmul(x, weight, bias)
    if x.is_cuda or not _is_faster_as_conv(x):
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight[:, :, None, None], bias)
    return out.permute(0, 2, 3, 1).contiguous().view(*x.shape[:-1], -1)


def has_cublas(x: Tensor, *_: object) -> bool:
    return x.is_cuda and x.dtype in DTYPES


def linear_into(out: Tensor, x: Any, weight: Any, bias: Tensor | None) -> None:
    """`x` and `out` are [rows, channels]. `out` may be some columns of a wider matrix."""
    if type(weight) is Quantized:
        (int8 if weight.format is INT8 else fp8).matmul(x, weight, bias, out)
    else:
        _linear_into(x, weight, bias, out)


@op(**MATMUL, writes="out")
def _linear_into(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    out.copy_(linear(x, weight, bias))


@_linear_into.implementation("cuBLAS's matmul into a buffer", lambda *args: has_cublas(*args))
def _cublas_linear_into(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)


def linear_gelu(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    """With tanh's approximation, which cuBLAS computes in the matmul's epilogue."""
    return _linear_gelu(x.flatten(0, len(x.shape) - 2), weight, bias).view(*x.shape[:-1], -1)


@op(**MATMUL)
def _linear_gelu(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    return F.gelu(linear(x, weight, bias), approximate="tanh")


def _has_gelu_epilogue(x: Any, weight: Any, bias: Tensor | None) -> bool:
    is_there = torch_private.addmm_activation is not None and not torch.version.hip
    return type(weight) is not Quantized and is_there and has_cublas(x)


@_linear_gelu.implementation("cuBLAS's matmul with GELU", _has_gelu_epilogue)
def _cublas_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = x.new_zeros(len(weight)) if bias is None else bias  # The epilogue needs one.
    return torch_private.addmm_activation(bias, x, weight.t(), use_gelu=True)


@op(**MATMUL)
def add_linear(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Add `linear(x, weight)` to `out` in place. Both are [rows, channels]."""
    return out.add_(linear(x, weight)) if x.is_cuda or _is_faster_as_conv(x) else out.addmm_(x, weight.t())


@add_linear.implementation("cuBLAS's matmul with a residual", lambda *args: has_cublas(*args))
def _cublas_add_linear(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return out.addmm_(x, weight.t())


def joined_linear(x: Tensor, joined: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` of images, with the channels of `x` followed by those of `joined`."""
    if not x.is_cuda:
        return linear(torch.cat([x, joined], 3), weight, bias)
    first, second = weight.split_with_sizes((x.shape[3], joined.shape[3]), 1)
    return add_linear(linear(x.flatten(0, 2), first, bias), joined.flatten(0, 2), second).view(
        *x.shape[:3], -1
    )


def _is_faster_as_conv(x: Tensor) -> bool:
    """On a CPU, convolutions go to oneDNN and matmuls to MKL, which is half as fast on AMD's processors."""
    is_large = x.numel() >= _MIN_ROWS_AS_CONV * x.shape[-1]
    return x.is_cpu and x.dtype == torch.float32 and is_large and torch.backends.mkl.is_available()
