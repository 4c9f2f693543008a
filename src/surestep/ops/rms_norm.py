"""RMSNorm with the gated residual before it and the modulation after it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from surestep.ops.adaptive_norm import Norm
from surestep.ops.backend import kernels, shape_error
from surestep.ops.forms import TOKENS
from surestep.ops.op import op
from surestep.ops.quantizing import quantize_into
from surestep.ops.tokens import check_terms, in_rows, suits_kernels, upcast
from surestep.ops.values import Format, Quantized, buffers_of, dense, empty_tokens

_NO_NORM = Norm(None, None, 0.0)


def adaptive_rms_norm(
    x: Tensor,
    norm: Norm | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    *,
    update_norm: Norm | None = None,
    offsets: tuple[Tensor | None, ...] = (None, None, None),
    out_format: Format | None = None,
) -> tuple[Tensor, Any]:
    """`total = x + update_norm(update) × gate`, and `norm(total) × (1 + scale) + shift`.

    Any term may be left out. Without `norm`, the second result is None. Terms are as in `adaptive_norm`.
    `offsets` are added to the gate, scale and shift. Each is [channels] or None.
    """
    check_terms(x, update, gate, scale, shift)
    (gamma, beta, eps), (update_gamma, update_beta, update_eps) = norm or _NO_NORM, update_norm or _NO_NORM
    if beta is not None or update_beta is not None:
        raise ValueError("adaptive_rms_norm got a norm with a beta; an RMSNorm has none")
    for weight in (gamma, update_gamma):
        if weight is not None and weight.shape != x.shape[2:]:
            raise shape_error("adaptive_rms_norm", "gamma", weight, x.shape[2:])
    if update_norm is not None and (update is None or update_gamma is None):
        raise ValueError("adaptive_rms_norm got update_norm without an update or without a gamma")
    for term, offset in zip((gate, scale, shift), offsets, strict=True):
        if term is None and offset is not None:
            raise ValueError("adaptive_rms_norm got an offset without its gate, scale or shift")
        if offset is not None and offset.shape != x.shape[2:]:
            raise shape_error("adaptive_rms_norm", "offsets", offset, x.shape[2:])
    out = None if norm is None else empty_tokens(x.shape, x, out_format)
    return _rms_norm(x, update, gate, scale, shift, update_gamma, gamma, offsets, update_eps, eps, out), out


@op(**dict.fromkeys(("x", "update", "gate", "scale", "shift", "out"), TOKENS), writes="out")  # type: ignore[arg-type]
def _rms_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    update_gamma: Tensor | None,
    gamma: Tensor | None,
    offsets: tuple[Tensor | None, ...],
    update_eps: float,
    eps: float,
    out: Tensor | Quantized | None,
) -> Tensor:
    total, value = x, upcast(x)
    pairs = zip((gate, scale, shift), offsets, strict=True)
    gate, scale, shift = (term if offset is None else upcast(term) + offset for term, offset in pairs)
    if update is not None:
        term = upcast(update)
        if update_gamma is not None:
            term = F.rms_norm(term, x.shape[2:], update_gamma.to(term.dtype), update_eps)
        value = value + (term if gate is None else term * gate)
        total = value.to(x.dtype).contiguous()
    if out is not None:
        value = F.rms_norm(value, x.shape[2:], None if gamma is None else gamma.to(value.dtype), eps)
        value = value if scale is None else value.addcmul_(value, scale)
        value = value if shift is None else value.add_(shift)
        if isinstance(out, Quantized):
            quantize_into(out, value)
        else:
            out.copy_(value)
    return total


@_rms_norm.implementation(
    "the kernel for an adaptive RMSNorm", lambda *args: suits_kernels(*args[:7], *args[7])
)
def _triton_rms_norm(*args: Any) -> Tensor:
    *tokens, update_gamma, gamma, offsets, update_eps, eps, out = args
    buffers = () if out is None else buffers_of(out)
    norms = dense(update_gamma), dense(gamma), tuple(map(dense, offsets)), update_eps, eps
    return kernels().rms_norm.rms_norm(*map(in_rows, tokens), *norms, *buffers)
