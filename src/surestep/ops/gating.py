"""The gated activation of a transformer's feed-forward."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from surestep.ops import int8
from surestep.ops.backend import has_kernels, has_tma, kernels, own_matmuls, shape_error
from surestep.ops.linear import linear
from surestep.ops.op import op
from surestep.ops.quantizing import quantized_rows
from surestep.ops.values import INT8, Quantized


def geglu(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    """`gate(linear(x))`, for `x` of [rows, channels]."""
    outputs, depth = weight.shape
    if x.shape[1:] != (depth,):
        raise ValueError(f"geglu needs x of shape [rows, {depth}], got {list(x.shape)}")
    if bias is not None and bias.shape != (outputs,):
        raise shape_error("geglu", "bias", bias, (outputs,))
    if type(weight) is Quantized:
        if weight.format is INT8:
            return int8.matmul(x, weight, bias, gates=True)
        return _geglu(quantized_rows(x, weight), weight, bias)
    return _geglu(x.contiguous(), weight.contiguous(), bias)


@op(x=(19,))
def _geglu(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    return gate(linear(x, weight, bias))


def _suits_kernel(x: Any, weight: Any, bias: Tensor | None) -> bool:
    if bias is None or weight.shape[1] % 8 or weight.shape[0] % 16:
        return False
    if type(weight) is Quantized:
        return has_tma(bias.device) and has_kernels(bias) and own_matmuls(bias, x.values, weight.values)
    return has_kernels(x, weight, bias) and own_matmuls(x, weight)


@_geglu.implementation(
    "the kernel for GEGLU's matmul",
    _suits_kernel,
    race_on=lambda noise: (noise(4096, 1280), noise(10240, 1280), noise(10240)),
)
def _triton_geglu(x: Any, weight: Any, bias: Tensor) -> Tensor:
    if type(weight) is Quantized:
        return kernels().geglu.geglu(x.values, weight.values, bias.contiguous(), x.scales, weight.scales)
    launch = kernels().geglu.geglu if has_tma(x.device) else kernels().geglu.geglu_without_tma
    return launch(x, weight, bias.contiguous())


def gate(x: Tensor) -> Tensor:
    """The first half of the channels, times the GELU of the second."""
    if x.shape[-1] % 2:
        raise ValueError(f"gate needs an even number of channels, got {x.shape[-1]}")
    return _gate(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


@op(x=(19,))
def _gate(x: Tensor) -> Tensor:
    value, gate_value = x.chunk(2, dim=-1)
    return F.gelu(gate_value).mul_(value)


@_gate.implementation("the kernel for GEGLU's gate", has_kernels)
def _triton_gate(x: Tensor) -> Tensor:
    return kernels().geglu.gate(x.contiguous())
