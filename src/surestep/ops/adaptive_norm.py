"""The passes over a diffusion transformer's tokens, which may be slices of a longer or wider tensor."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import kernels, shape_error
from surestep.ops.forms import TOKENS
from surestep.ops.op import op
from surestep.ops.quantizing import quantize_into
from surestep.ops.tokens import check_terms, in_rows, suits_kernels, upcast
from surestep.ops.values import Format, Quantized, buffers_of, dense, empty_tokens

# Cosines and sines, each [positions, head_dim] or [samples, positions, heads, head_dim].
Rope = tuple[Tensor, Tensor]


class Norm(NamedTuple):
    gamma: Tensor | None
    beta: Tensor | None
    eps: float


def gated_sum(x: Tensor, update: Tensor, gate: Tensor | None = None) -> Tensor:
    """`x + update × gate`, in a new tensor. A gate may serve all samples or all positions."""
    check_terms(x, update, gate)
    return _gated_sum(x, update, gate)


@op(x=TOKENS, update=TOKENS, gate=TOKENS)
def _gated_sum(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    total = x.new_empty(x.shape)
    return torch.add(x, update, out=total) if gate is None else torch.addcmul(x, update, gate, out=total)


@_gated_sum.implementation("the kernel for a gated sum", lambda *args: suits_kernels(*args))
def _triton_gated_sum(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    return kernels().adaptive_norm.adaptive_norm(*map(in_rows, (x, update, gate)))


def adaptive_norm(
    x: Tensor,
    norm: Norm,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    *,
    out: Tensor | Quantized | None = None,
    out_format: Format | None = None,
) -> tuple[Tensor, Any]:
    """`total = x + update × gate`, and `layer_norm(total) × (1 + scale) + shift`, which goes to `out`."""
    gamma, beta, eps = norm
    out = empty_tokens(x.shape, x, out_format) if out is None else out
    check_terms(x, update, gate, scale, shift)
    if (scale is None) != (shift is None):
        raise ValueError(
            f"adaptive_norm needs both scale and shift, got only {'shift' if scale is None else 'scale'}"
        )
    values = buffers_of(out)[0]
    if (out.shape, out.dtype) != (x.shape, x.dtype) or in_rows(values) is not values:
        raise ValueError(
            f"adaptive_norm needs out of shape {list(x.shape)} and {x.dtype} with contiguous rows, "
            f"got {list(out.shape)} and {out.dtype} with strides {values.stride()}"
        )
    if gamma is not None and gamma.shape != x.shape[2:]:
        raise shape_error("adaptive_norm", "gamma", gamma, x.shape[2:])
    if beta is not None and beta.shape != x.shape[2:]:
        raise shape_error("adaptive_norm", "beta", beta, x.shape[2:])
    if beta is not None and gamma is None:
        raise ValueError("adaptive_norm got beta without gamma; pass both, or gamma alone")
    return _adaptive_norm(x, update, gate, scale, shift, gamma, beta, eps, out), out


@op(**dict.fromkeys(("x", "update", "gate", "scale", "shift", "out"), TOKENS), writes="out")  # type: ignore[arg-type]
def _adaptive_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    out: Tensor | Quantized,
) -> Tensor:
    total = x if update is None else gated_sum(x, update, gate)
    normed = F.layer_norm(upcast(total), x.shape[2:], upcast(gamma), upcast(beta), eps)
    if scale is not None and shift is not None:
        normed.addcmul_(normed, scale).add_(shift)
    if isinstance(out, Quantized):
        quantize_into(out, normed)
    else:
        out.copy_(normed)
    return total


@_adaptive_norm.implementation("the kernel for an adaptive norm", lambda *args: suits_kernels(*args[:7]))
def _triton_adaptive_norm(*args: Any) -> Tensor:
    x, update, gate, scale, shift, gamma, beta, eps, out = args
    summed, terms = map(in_rows, (x, update, gate)), map(in_rows, (scale, shift))
    affine = dense(gamma), dense(beta), eps
    return kernels().adaptive_norm.adaptive_norm(*summed, *affine, *terms, *buffers_of(out))


def head_norm(x: Tensor, head_dim: int, norm: Norm | None, rope: Rope | None, *, split: bool = False) -> None:
    """Normalize queries or keys in place, then apply RoPE to each pair of adjacent channels.

    A norm with a `beta` is a LayerNorm of each head. Any other is an RMS norm, as wide as its `gamma`.
    With `split`, RoPE pairs the two halves of a head instead, and its tables are
    [samples, positions, heads, head_dim / 2].
    """
    gamma, beta, eps = norm or (None, None, 0.0)
    if gamma is None and rope is None:
        return
    samples, rows, channels = x.shape
    if channels % head_dim or in_rows(x) is not x:
        raise ValueError(
            f"head_norm needs contiguous rows divisible by head_dim={head_dim}, "
            f"got {channels} channels with strides {x.stride()}"
        )
    spans = ((head_dim,),) if beta is not None else ((head_dim,), (channels,))
    if gamma is not None and gamma.shape not in spans:
        raise shape_error("head_norm", "gamma", gamma, *spans)
    if beta is not None and beta.shape not in spans:
        raise shape_error("head_norm", "beta", beta, *spans)
    if rope is not None:
        shape: tuple[int, ...] = rows, head_dim
        if split or rope[0].dim() == 4:
            shape = samples, rows, channels // head_dim, head_dim // 2 if split else head_dim
        if head_dim % 2 or any(table.shape != shape for table in rope):
            raise ValueError(
                f"head_norm needs an even head_dim and RoPE tables of shape {list(shape)}, "
                f"got head_dim={head_dim} and tables of {[list(table.shape) for table in rope]}"
            )
        if split and beta is not None:
            raise ValueError("head_norm got a norm with a beta and split=True; split RoPE takes an RMS norm")
    _head_norm(x, gamma, beta, rope, head_dim, eps)


def _head_norm_sizes(x: Tensor, gamma: Any, beta: Any, rope: Rope | None, *_: object) -> dict[str, Any]:
    return {"x": TOKENS, "rope": TOKENS if rope and rope[0].dim() == 4 else TOKENS[1:]}


@op(sizes_of=_head_norm_sizes, writes="x")
def _head_norm(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, rope: Rope | None, head_dim: int, eps: float
) -> None:
    value = upcast(x)
    if gamma is not None:
        value = value.unflatten(2, (-1, len(gamma)))
        if beta is None:
            value = F.rms_norm(value, gamma.shape, upcast(gamma), eps)
        else:
            value = F.layer_norm(value, gamma.shape, upcast(gamma), upcast(beta), eps)
    if rope is not None:
        value = _rotated(value.reshape(*x.shape[:2], -1, head_dim), rope)
    x.copy_(value.reshape(x.shape))


def _rotated(heads: Tensor, rope: Rope) -> Tensor:
    cosines, sines = (table if table.dim() == 4 else table[:, None] for table in rope)
    if cosines.shape[-1] < heads.shape[3]:
        real, imaginary = heads.chunk(2, 3)
        return torch.cat([real * cosines - imaginary * sines, imaginary * cosines + real * sines], 3)
    real, imaginary = heads.unflatten(3, (-1, 2)).unbind(4)
    return (torch.stack([-imaginary, real], 4).flatten(3) * sines).addcmul_(heads, cosines)


@_head_norm.implementation(
    "the kernel for the heads' norm and RoPE",
    lambda x, gamma, beta, rope, *_: suits_kernels(x, None, gamma, beta, *rope or ()),
)
def _triton_head_norm(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, rope: Rope | None, head_dim: int, eps: float
) -> None:
    tables = rope and tuple(table.float().contiguous() for table in rope)
    kernels().head_norm.head_norm(x, head_dim, dense(gamma), dense(beta), eps, tables)
