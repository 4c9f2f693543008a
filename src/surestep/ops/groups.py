"""GroupNorm, with the additions before it and the activation after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import are_images_small, has_kernels, kernels, shape_error
from surestep.ops.forms import FRAMES, IMAGE, SAMPLES
from surestep.ops.fp8 import quantize_images
from surestep.ops.moments import group_statistics, take_moments
from surestep.ops.norms import add_biases
from surestep.ops.op import op
from surestep.ops.values import FeatureMap, Format, Quantized, buffers_of, dense


def group_norm(
    x: FeatureMap,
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
    joined: FeatureMap | None = None,
    out_format: Format | None = None,
    gains: Tensor | None = None,
) -> Any:
    """Normalize `x + bias + time` over each group and each run of `frames` samples, then SiLU if asked.

    `joined`'s channels follow those of `x`. `bias` is [channels], and `time` [1 or samples, channels].
    With `out_format`, the result is quantized for `fp8_conv`. With `gains`, it is the fp16 input of
    `fp16_conv`.
    """
    values, others = x.values, None if joined is None else joined.values
    samples, height, width, channels = values.shape
    if others is not None:
        if others.shape[:3] != (samples, height, width):
            raise shape_error("group_norm", "joined", others, (samples, height, width, others.shape[3]))
        channels += others.shape[3]
    _check_group_norm(samples, channels, gamma, beta, groups, bias, frames)
    if time is not None and time.shape not in ((1, channels), (samples, channels)):
        raise shape_error("group_norm", "time", time, (1, channels), (samples, channels))
    if gains is not None and gains.shape != (channels,):
        raise shape_error("group_norm", "gains", gains, (channels,))
    settings = gamma, beta, groups, eps, bias, time, frames, silu, overwrite
    return _group_norm(x, joined, *settings, out_format, gains)


@op(x=IMAGE, joined=IMAGE, time=(SAMPLES,), frames=FRAMES)
def _group_norm(
    x: FeatureMap,
    joined: FeatureMap | None,
    gamma: Tensor,
    beta: Tensor,
    groups: int,
    eps: float,
    bias: Tensor | None,
    time: Tensor | None,
    frames: int,
    silu: bool,
    overwrite: bool,
    out_format: Format | None,
    gains: Tensor | None,
) -> Any:
    values, bias = x.values, add_biases(bias, time)
    if joined is not None:
        values, overwrite = torch.cat([values, joined.values], 3), True
    samples, height, width, channels = values.shape
    if x.moments is not None and joined is None:
        mean, variance = group_statistics(x.moments, channels, groups, bias, frames)
        center, scale = (
            term.repeat_interleave(frames, 0).repeat_interleave(channels // groups, 1)[:, None, None]
            for term in (mean, (variance + eps).rsqrt())
        )
        if bias is not None:
            center = center - bias.view(-1, 1, 1, channels)
        out = torch.addcmul(beta, values - center, scale * gamma, out=values.new_empty(values.shape))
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
    if gains is not None:
        return out.mul_(gains).half()
    return quantize_images(out, frames, out_format) if out_format else out


def _suits_kernels(x: FeatureMap, joined: FeatureMap | None, gamma: Tensor, beta: Tensor, *rest: Any) -> bool:
    _, _, bias, time = rest[:4]
    return has_kernels(x.values, joined and joined.values, gamma, beta, bias, time)  # type: ignore[arg-type]


def _is_small(x: FeatureMap, joined: FeatureMap | None, gamma: Tensor, beta: Tensor, *rest: Any) -> bool:
    if not (are_images_small() and _suits_kernels(x, joined, gamma, beta, *rest)):
        return False
    if x.moments is not None or (joined is not None and joined.moments is not None):
        return False  # They spare the first of its two passes.
    groups, *_, frames, _, _, out_format, gains = rest
    is_plain = frames == 1 and not out_format and gains is None
    return is_plain and gamma.shape[0] // groups <= kernels().small_norm.MAX_GROUP_CHANNELS


@_group_norm.implementation("the kernel for a small image's GroupNorm", _is_small)
def _small_group_norm(
    x: FeatureMap, joined: FeatureMap | None, gamma: Tensor, beta: Tensor, *rest: Any
) -> Tensor:
    groups, eps, bias, time, _, silu, overwrite, *_ = rest
    values, others, out = _buffers(x, joined, gamma.shape[0], overwrite)
    settings = (gamma.contiguous(), beta.contiguous(), groups, eps, dense(bias), dense(time))
    return kernels().small_norm.group_norm(values, others, *settings, silu, out)


@_group_norm.implementation("the kernels for GroupNorm", _suits_kernels)
def _triton_group_norm(
    x: FeatureMap, joined: FeatureMap | None, gamma: Tensor, beta: Tensor, *rest: Any
) -> Any:
    groups, eps, bias, time, frames, silu, overwrite, out_format, gains = rest
    values, others, out = _buffers(x, joined, gamma.shape[0], overwrite, out_format, gains is not None)
    peaks = values.new_empty((len(values), groups), dtype=torch.float32) if out_format else None
    first = _moments_of(values, x.moments)
    second = first if joined is None else _moments_of(others, joined.moments)
    settings = (gamma.contiguous(), beta.contiguous(), groups, eps, dense(bias), dense(time))
    affine = kernels().group_norm.merge_moments(first, second, *settings, frames, peaks, are_images_small())
    kernels().group_norm.apply_affine(values, others, affine, peaks, silu, dense(gains), *buffers_of(out))
    return out


def _buffers(
    x: FeatureMap,
    joined: FeatureMap | None,
    channels: int,
    overwrite: bool,
    out_format: Format | None = None,
    in_fp16: bool = False,
) -> tuple[Tensor, Tensor, Any]:
    """Both inputs, and the output."""
    values = x.values.contiguous()
    others, shape = values if joined is None else joined.values.contiguous(), (*values.shape[:3], channels)
    if in_fp16:
        return values, others, values.new_empty(shape, dtype=torch.float16)
    if out_format:
        scales = values.new_empty((len(values), 1, 1), dtype=torch.float32)
        return (
            values,
            others,
            Quantized(values.new_empty(shape, dtype=out_format.dtype), scales, values.dtype),
        )
    return values, others, values if overwrite and joined is None else values.new_empty(shape)


def group_affine(
    x: FeatureMap, gamma: Tensor, beta: Tensor, groups: int, eps: float, bias: Tensor | None, frames: int
) -> tuple[Tensor, Tensor]:
    """`group_norm` as a scale and a shift of `x`, each [runs, channels] in fp32 or fp64."""
    samples, _, _, channels = x.values.shape
    _check_group_norm(samples, channels, gamma, beta, groups, bias, frames)
    measured = x if x.moments is not None else FeatureMap(x.values, take_moments(x.values))
    return _group_affine(measured, gamma, beta, bias, groups, eps, frames)


@op(x=IMAGE, frames=FRAMES)
def _group_affine(
    x: FeatureMap, gamma: Tensor, beta: Tensor, bias: Tensor | None, groups: int, eps: float, frames: int
) -> tuple[Tensor, Tensor]:
    channels, moments = gamma.shape[0], take_moments(x.values) if x.moments is None else x.moments
    mean, variance = (
        term.repeat_interleave(channels // groups, 1)
        for term in group_statistics(moments, channels, groups, bias, frames)
    )
    scale = (variance + eps).rsqrt() * gamma
    return scale, beta - (mean if bias is None else mean - bias) * scale


@_group_affine.implementation(
    "the kernel for GroupNorm's scale and shift", lambda x, *rest: has_kernels(x.values, *rest[:3])
)
def _triton_group_affine(
    x: FeatureMap, gamma: Tensor, beta: Tensor, bias: Tensor | None, groups: int, eps: float, frames: int
) -> tuple[Tensor, Tensor]:
    settings = (gamma.contiguous(), beta.contiguous(), groups, eps, dense(bias), None, frames)
    return kernels().group_norm.merge_moments(x.moments, x.moments, *settings)[::frames].unbind(1)


def _check_group_norm(
    samples: int, channels: int, gamma: Tensor, beta: Tensor, groups: int, bias: Tensor | None, frames: int
) -> None:
    if not gamma.shape == beta.shape == (channels,):
        raise ValueError(
            f"group_norm needs gamma and beta of shape [{channels}], "
            f"got {list(gamma.shape)} and {list(beta.shape)}"
        )
    if channels % groups:
        raise ValueError(f"group_norm needs channels divisible by groups={groups}, got {channels}")
    if samples % frames:
        raise ValueError(f"group_norm needs a batch divisible by frames={frames}, got {samples}")
    if bias is not None and bias.shape != (channels,):
        raise shape_error("group_norm", "bias", bias, (channels,))


def _moments_of(values: Tensor, moments: Tensor | None) -> Tensor:
    return kernels().moments.take_moments(values) if moments is None else moments


def _two_pass_group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, groups: int, eps: float, bias: Tensor | None, frames: int
) -> Tensor:
    """PyTorch's channels-last GroupNorm sums raw squares one by one, which loses digits that fp32 has."""
    samples, _, _, channels = x.shape

    def over_group(of_channels: Tensor) -> Tensor:
        grouped = of_channels.view(-1, frames, groups, channels // groups)
        return grouped.mean((1, 3), keepdim=True).expand_as(grouped).reshape(samples, 1, 1, channels)

    means = x.mean((1, 2))
    center = over_group(means) if bias is None else over_group(means + bias) - bias.view(-1, 1, 1, channels)
    out = torch.sub(x, center, out=x.new_empty(x.shape))
    scale = (over_group(out.square_().mean((1, 2))) + eps).rsqrt_().mul_(gamma)
    return torch.addcmul(beta - center * scale, x, scale, out=out)
