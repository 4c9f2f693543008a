"""The additions that end a convolution, and LayerNorm with the additions around it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import are_images_small, has_kernels, kernels, shape_error
from surestep.ops.forms import IMAGE, SAMPLES, TOKENS
from surestep.ops.op import op
from surestep.ops.quantizing import quantize
from surestep.ops.values import FeatureMap, Format, buffers_of, dense, empty_tokens

_MAX_CHANNELS = 8192


def finish(
    x: Tensor, bias: Tensor | None, residual: Tensor | None = None, scale: Tensor | None = None
) -> FeatureMap:
    """Overwrite `x` with `(x + bias) × scale + residual`. `scale` is fp32, one for each sample."""
    if bias is None and residual is None and scale is None:
        return FeatureMap(x)
    check_finish(x.shape, bias, residual, scale)
    return _finish(x, bias, residual, scale)


@op(x=IMAGE, residual=IMAGE, scale=(SAMPLES,))
def _finish(x: Tensor, bias: Tensor | None, residual: Tensor | None, scale: Tensor | None) -> FeatureMap:
    if bias is not None:
        x += bias
    if scale is not None:
        x *= scale.view(-1, 1, 1, 1)
    if residual is not None:
        x += residual
    return FeatureMap(x.contiguous())


@_finish.implementation(
    "the kernel for a bias and a residual", lambda x, bias, residual, _: has_kernels(x, bias, residual)
)
def _triton_finish(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, scale: Tensor | None
) -> FeatureMap:
    x = x.contiguous()
    if are_images_small() and scale is None:  # Their GroupNorm takes no moments.
        kernels().residual.add_residual(x, dense(bias), dense(residual))
        return FeatureMap(x)
    return FeatureMap(x, kernels().moments.take_moments(x, dense(bias), dense(scale), dense(residual)))


def check_finish(
    shape: tuple[int, ...], bias: Tensor | None, residual: Tensor | None, scale: Tensor | None
) -> None:
    if bias is not None and bias.shape != shape[3:]:
        raise shape_error("the convolution", "bias", bias, shape[3:])
    if residual is not None and residual.shape != shape:
        raise shape_error("the convolution", "residual", residual, shape)
    if scale is not None and (scale.shape, scale.dtype) != (shape[:1], torch.float32):
        raise ValueError(
            f"the convolution needs scale of shape [{shape[0]}] in torch.float32, "
            f"got {list(scale.shape)} in {scale.dtype}"
        )


def layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    update: Tensor | None = None,
    bias: Tensor | None = None,
    next_bias: Tensor | None = None,
    out_format: Format | None = None,
) -> tuple[Tensor, Any]:
    """With `total = x + update + bias`, return `total + next_bias` and the norm of `total`, in `out_format`.

    Each row of `bias` serves an equal run of `x`'s samples. The first result is `x` itself only if nothing
    is added.
    """
    channels = x.shape[-1]
    if not gamma.shape == beta.shape == (channels,):
        raise ValueError(
            f"layer_norm needs gamma and beta of shape [{channels}], "
            f"got {list(gamma.shape)} and {list(beta.shape)}"
        )
    if update is not None and update.shape != x.shape:
        raise shape_error("layer_norm", "update", update, x.shape)
    if next_bias is not None and next_bias.shape != (channels,):
        raise shape_error("layer_norm", "next_bias", next_bias, (channels,))
    if bias is not None and (bias.shape[-1] != channels or x.shape[0] % (bias.numel() // channels)):
        raise ValueError(
            f"layer_norm needs bias of {channels} channels, whose rows divide the batch of {x.shape[0]}, "
            f"got {list(bias.shape)}"
        )
    rows = None if bias is None else bias.view(-1, channels)
    return _layer_norm(x, gamma, beta, update, rows, next_bias, eps, out_format)


def _layer_norm_sizes(x: Tensor, *_: object) -> dict[str, tuple[int, ...]]:
    leading = (*TOKENS, 2)[: x.dim() - 1]
    return {"x": leading, "update": leading, "bias": (SAMPLES // 2,)}


@op(sizes_of=_layer_norm_sizes)
def _layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    update: Tensor | None,
    bias: Tensor | None,
    next_bias: Tensor | None,
    eps: float,
    out_format: Format | None,
) -> tuple[Tensor, Any]:
    total = add_terms(x, update, bias)
    normed = F.layer_norm(total, gamma.shape, gamma, beta, eps)
    return add_terms(total, None, next_bias), quantize(normed, None, out_format) if out_format else normed


@_layer_norm.implementation(
    "the kernel for LayerNorm",
    lambda x, *rest: x.shape[-1] <= _MAX_CHANNELS and has_kernels(x, *rest[:5]),
)
def _triton_layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, *rest: Any) -> tuple[Tensor, Any]:
    *terms, eps, out_format = rest
    x = x.contiguous()
    out = empty_tokens(x.shape, x, out_format)
    affine = dense(gamma), dense(beta), eps
    return kernels().layer_norm.layer_norm(x, *affine, *map(dense, terms), *buffers_of(out)), out


def add_terms(x: Tensor, update: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x + update + bias`, where each row of `bias` serves an equal run of `x`'s samples."""
    if bias is None:
        return x if update is None else x + update
    bias = bias.view(-1, 1, x.shape[-1])
    total = ((x if update is None else update).reshape(len(bias), -1, x.shape[-1]) + bias).view(x.shape)
    return total if update is None else total.add_(x)


def add_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second
