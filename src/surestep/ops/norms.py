"""Normalisation, with the additions around it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import are_pictures_small, kernels_for, require
from surestep.ops.fp8 import FORMAT, Narrow, buffers_of, narrow, narrow_pictures
from surestep.ops.moments import group_statistics, take_moments

_WIDEST_LAYER_NORM = 8192


class Picture(NamedTuple):
    """Contiguous values, and perhaps the GroupNorm moments of the picture that they are, or are a band of."""

    values: Tensor
    moments: Tensor | None = None


def finish(
    x: Tensor, bias: Tensor | None, residual: Tensor | None = None, scale: Tensor | None = None
) -> Picture:
    """Overwrite `x` with `(x + bias) × scale + residual`. `scale` is fp32, one for each sample."""
    if bias is None and residual is None and scale is None:
        return Picture(x)
    check_finish(x.shape, bias, residual, scale)
    if kernels := kernels_for(x, bias, residual):
        x = x.contiguous()
        return Picture(x, kernels.moments.take_moments(x, *map(dense, (bias, scale, residual))))
    if bias is not None:
        x += bias
    if scale is not None:
        x *= scale.view(-1, 1, 1, 1)
    if residual is not None:
        x += residual
    return Picture(x.contiguous())


def check_finish(
    shape: tuple[int, ...], bias: Tensor | None, residual: Tensor | None, scale: Tensor | None
) -> None:
    require(bias is None or bias.shape == shape[3:], "the bias does not fit the channels")
    require(residual is None or residual.shape == shape, "the residual has another shape")
    require(scale is None or (scale.shape, scale.dtype) == (shape[:1], torch.float32), "a scale is amiss")


def group_norm(
    x: Picture,
    gamma: Tensor,
    beta: Tensor,
    groups: int,
    eps: float,
    *,
    bias: Tensor | None = None,
    time: Tensor | None = None,
    frames: int = 1,
    silu: bool = False,
    overwrite: bool = False,
    joined: Picture | None = None,
    narrows: bool = False,
) -> Any:
    """Normalise `x + bias + time` over each group and each run of `frames` samples, then SiLU if asked.

    `joined`'s channels follow those of `x`. `bias` is [channels], and `time` [1 or samples, channels].
    With `narrows`, the result is in FP8 for `narrow_conv`.
    """
    values, others = x.values, None if joined is None else joined.values
    samples, height, width, channels = values.shape
    if others is not None:
        require(others.shape[:3] == (samples, height, width), "the joined pictures differ in size")
        channels += others.shape[3]
    require(
        gamma.shape == beta.shape == (channels,) and channels % groups == 0, "the norm has other channels"
    )
    require(samples % frames == 0, "the batch is not a whole number of clips")
    require(bias is None or bias.shape == (channels,), "the bias does not fit the channels")
    require(time is None or time.shape in ((1, channels), (samples, channels)), "the time embedding is amiss")
    if kernels := kernels_for(values, others, gamma, beta, bias, time):
        values = values.contiguous()
        others, shape = values if others is None else others.contiguous(), (samples, height, width, channels)
        settings = (gamma.contiguous(), beta.contiguous(), groups, eps, dense(bias), dense(time))
        out: Any = values
        peaks = None
        if narrows:
            peaks = values.new_empty((samples, groups), dtype=torch.float32)
            out = Narrow(
                values.new_empty(shape, dtype=FORMAT), peaks.new_empty((samples, 1, 1)), values.dtype
            )
        elif joined is not None or not overwrite:
            out = values.new_empty(shape)
        is_small = are_pictures_small() and frames == 1 and not narrows
        if is_small and channels // groups <= kernels.small_norm.WIDEST_GROUP:
            return kernels.small_norm.group_norm(values, others, *settings, silu, out)
        first = _moments_of(kernels, values, x.moments)
        second = first if joined is None else _moments_of(kernels, others, joined.moments)
        affine = kernels.group_norm.merge_moments(first, second, *settings, frames, peaks)
        kernels.group_norm.apply_affine(values, others, affine, peaks, silu, *buffers_of(out))
        return out
    bias = add_biases(bias, time)
    if others is not None:
        values, overwrite = torch.cat([values, others], 3), True
    if x.moments is not None and joined is None:
        mean, variance = group_statistics(x.moments, channels, groups, bias, frames)
        centre, scale = (
            term.repeat_interleave(frames, 0).repeat_interleave(channels // groups, 1)[:, None, None]
            for term in (mean, (variance + eps).rsqrt())
        )
        if bias is not None:
            centre = centre - bias.view(-1, 1, 1, channels)
        out = torch.addcmul(beta, values - centre, scale * gamma, out=values.new_empty(values.shape))
    elif values.dtype == torch.float32:
        out = _two_pass_group_norm(values, gamma, beta, groups, eps, bias, frames)
    else:
        if bias is not None:
            bias = bias.view(-1, 1, 1, channels)
            values = values.add_(bias) if overwrite else values + bias
        clips = values.reshape(samples // frames, frames * height, width, channels).permute(0, 3, 1, 2)
        out = (
            F.group_norm(clips, groups, gamma, beta, eps).permute(0, 2, 3, 1).contiguous().view(values.shape)
        )
    out = F.silu(out, inplace=True) if silu else out
    return narrow_pictures(out, frames) if narrows else out


def group_affine(
    x: Picture, gamma: Tensor, beta: Tensor, groups: int, eps: float, bias: Tensor | None, frames: int
) -> tuple[Tensor, Tensor]:
    """`group_norm` as a scale and a shift of `x`, each [runs, channels] in fp32 or wider."""
    samples, _, _, channels = x.values.shape
    require(
        gamma.shape == beta.shape == (channels,) and channels % groups == 0, "the norm has other channels"
    )
    require(samples % frames == 0 and (bias is None or bias.shape == (channels,)), "the clip is amiss")
    moments = take_moments(x.values) if x.moments is None else x.moments
    if kernels := kernels_for(x.values, gamma, beta, bias):
        settings = (gamma.contiguous(), beta.contiguous(), groups, eps, dense(bias), None, frames)
        return kernels.group_norm.merge_moments(moments, moments, *settings)[::frames].unbind(1)
    mean, variance = (
        term.repeat_interleave(channels // groups, 1)
        for term in group_statistics(moments, channels, groups, bias, frames)
    )
    scale = (variance + eps).rsqrt() * gamma
    return scale, beta - (mean if bias is None else mean - bias) * scale


def _moments_of(kernels: Any, values: Tensor, moments: Tensor | None) -> Tensor:
    return kernels.moments.take_moments(values) if moments is None else moments


def _two_pass_group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, groups: int, eps: float, bias: Tensor | None, frames: int
) -> Tensor:
    """PyTorch's channels-last GroupNorm sums raw squares one by one, which loses digits that fp32 has."""
    samples, _, _, channels = x.shape

    def over_group(of_channels: Tensor) -> Tensor:
        grouped = of_channels.view(-1, frames, groups, channels // groups)
        return grouped.mean((1, 3), keepdim=True).expand_as(grouped).reshape(samples, 1, 1, channels)

    means = x.mean((1, 2))
    centre = over_group(means) if bias is None else over_group(means + bias) - bias.view(-1, 1, 1, channels)
    out = torch.sub(x, centre, out=x.new_empty(x.shape))
    scale = (over_group(out.square_().mean((1, 2))) + eps).rsqrt_().mul_(gamma)
    return torch.addcmul(beta - centre * scale, x, scale, out=out)


def layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    update: Tensor | None = None,
    bias: Tensor | None = None,
    next_bias: Tensor | None = None,
    narrows: bool = False,
) -> tuple[Tensor, Any]:
    """With `total = x + update + bias`, return `total + next_bias` and the norm of `total`, in FP8 if asked.

    Each row of `bias` serves an equal run of `x`'s samples. The first result is `x` itself only if nothing
    is added.
    """
    channels = x.shape[-1]
    require(gamma.shape == beta.shape == (channels,), "the norm has other channels")
    require(update is None or update.shape == x.shape, "the update has another shape")
    require(next_bias is None or next_bias.shape == (channels,), "the bias does not fit the channels")
    require(
        bias is None or (bias.shape[-1] == channels and x.shape[0] % (bias.numel() // channels) == 0),
        "the bias does not fit the batch",
    )
    if channels <= _WIDEST_LAYER_NORM and (kernels := kernels_for(x, gamma, beta, update, bias, next_bias)):
        x, terms = x.contiguous(), map(dense, (update, bias, next_bias))
        out = Narrow.empty(x.shape, x) if narrows else torch.empty_like(x)
        return kernels.layer_norm.layer_norm(x, dense(gamma), dense(beta), eps, *terms, *buffers_of(out)), out
    total = add_terms(x, update, bias)
    normed = F.layer_norm(total, (channels,), gamma, beta, eps)
    return add_terms(total, None, next_bias), narrow(normed) if narrows else normed


def add_terms(x: Tensor, update: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x + update + bias`, where each row of `bias` serves an equal run of `x`'s samples."""
    if bias is None:
        return x if update is None else x + update
    bias = bias.view(-1, 1, x.shape[-1])
    total = ((x if update is None else update).reshape(len(bias), -1, x.shape[-1]) + bias).view(x.shape)
    return total if update is None else total.add_(x)


def add_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
