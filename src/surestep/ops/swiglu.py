"""The gated activation of newer transformers' feed-forwards."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels, shape_error
from surestep.ops.op import op


def swiglu(gate: Tensor, value: Tensor, out: Tensor | None = None) -> Tensor:
    """`silu(gate) × value`. Each may be some of the channels of a wider tensor, and `out` may be either."""
    out = gate.new_empty(gate.shape) if out is None else out
    for name, tensor in (("value", value), ("out", out)):
        if tensor.shape != gate.shape:
            raise shape_error("swiglu", name, tensor, gate.shape)
    channels = gate.shape[-1]
    _swiglu(gate.reshape(-1, channels), value.reshape(-1, channels), out.view(-1, channels))
    return out


@op(gate=(19,), value=(19,), out=(19,), writes="out")
def _swiglu(gate: Tensor, value: Tensor, out: Tensor) -> None:
    exact = gate.to(torch.promote_types(gate.dtype, torch.float32))
    out.copy_(F.silu(exact).mul_(value))


def _suits_kernel(*tensors: Tensor) -> bool:
    return all(tensor.stride(1) == 1 for tensor in tensors) and has_kernels(*tensors)


@_swiglu.implementation("the kernel for SwiGLU's gate", _suits_kernel)
def _triton_swiglu(gate: Tensor, value: Tensor, out: Tensor) -> None:
    kernels().swiglu.swiglu(gate, value, out)
