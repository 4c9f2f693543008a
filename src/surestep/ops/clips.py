"""Convolutions and norms over clips, which are [clips, frames, height, width, channels]."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, has_tma, kernels, own_matmuls, shape_error
from surestep.ops.conv import tiling_for
from surestep.ops.norms import check_finish, finish
from surestep.ops.op import op
from surestep.ops.values import FeatureMap, dense

Stride = tuple[int, int, int]
# cuDNN's fast kernels count in 32 bits.
_MAX_ELEMENTS = 2**31 - 1
_MAX_NORM_CHANNELS = 8192
# The floor of `F.normalize`, squared.
_MIN_SQUARES = 1e-24
# cuDNN has no kernel for Hopper at Wan's 96 channels, and is faster than ours on wide layers.
_OWN_CHANNELS = range(96, 129, 8)
_CLIP = (2, 2, 3, 5)


def conv_over_clip(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    stride: Stride = (1, 1, 1),
    is_padded: bool = False,
    takes_moments: bool = False,
) -> FeatureMap:
    """`conv3d(x) + residual`. Zeros surround each frame unless `x` is padded already. No frame is added."""
    depth, taps = weight.shape[1:3]
    if x.shape[4] != depth or x.shape[1] < taps:
        raise ValueError(
            f"conv_over_clip needs {depth} channels and at least {taps} frames, "
            f"got {x.shape[4]} channels and {x.shape[1]} frames"
        )
    clips, frames, *rest = _shape_of(x, weight, stride, is_padded)
    check_finish((clips * frames, *rest), bias, None if residual is None else residual.flatten(0, 1), None)
    return _conv_over_clip(x, weight, bias, residual, stride, is_padded, takes_moments)


def _shape_of(x: Tensor, weight: Tensor, stride: Stride, is_padded: bool) -> tuple[int, ...]:
    spans = weight.shape[2:] if is_padded else (weight.shape[2], 1, 1)
    axes = zip(x.shape[1:4], spans, stride, strict=True)
    return len(x), *((length - span) // step + 1 for length, span, step in axes), len(weight)


def _clip_sizes(x: Tensor, weight: Tensor, *rest: Any) -> dict[str, tuple[int, ...]]:
    """The input has more frames than the output, and more pixels if it is padded."""
    taps, border = weight.shape[2], 2 * rest[3]
    sides = (
        border + (small if side > border + 1 else 1)
        for side, small in zip(x.shape[2:4], _CLIP[2:], strict=True)
    )
    return {"x": (2, min(x.shape[1], taps + 1), *sides), "residual": _CLIP}


@op(sizes_of=_clip_sizes)
def _conv_over_clip(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Stride,
    is_padded: bool,
    takes_moments: bool,
) -> FeatureMap:
    out = _torch_conv(x, weight, stride, is_padded)
    if not takes_moments:
        return FeatureMap(out if bias is None and residual is None else _add_residual(out, bias, residual))
    values, moments = finish(out.flatten(0, 1), bias, None if residual is None else residual.flatten(0, 1))
    return FeatureMap(values.view(out.shape), moments)


def _suits_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> bool:
    channels, depth, _, high, wide = weight.shape
    if (high, wide, rest[0]) != (3, 3, (1, 1, 1)) or channels not in _OWN_CHANNELS or depth % 32:
        return False
    clips = [clip for clip in (x, residual) if clip is not None]
    is_dense = all(map(Tensor.is_contiguous, clips))
    return is_dense and own_matmuls(*clips, weight) and has_kernels(x, weight, bias, residual)


def _suits_paired_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> bool:
    takes_moments = rest[2]
    if takes_moments or not has_tma(x.device) or not _suits_kernel(x, weight, bias, residual, *rest):
        return False
    return kernels().paired_conv.serves(weight.movedim(1, 4))


@_conv_over_clip.implementation("the kernel for a clip's convolution with 96 filters", _suits_paired_kernel)
def _triton_paired_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> FeatureMap:
    stride, is_padded, _ = rest
    out, filters = x.new_empty(_shape_of(x, weight, stride, is_padded)), weight.movedim(1, 4).contiguous()
    kernels().paired_conv.conv(x, filters, dense(bias), int(not is_padded), out, residual)
    return FeatureMap(out)


def _clip_to_race_on(noise: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Of Wan's outermost level."""
    x, weight = noise(1, 6, 192, 192, 96), noise(96, 3, 3, 3, 96).movedim(4, 1)
    return x, weight, noise(96), noise(1, 4, 192, 192, 96), (1, 1, 1), False, False


@_conv_over_clip.implementation(
    "the kernel for a clip's convolution", _suits_kernel, race_on=_clip_to_race_on
)
def _triton_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> FeatureMap:
    (stride, is_padded, takes_moments), conv = rest, kernels().conv
    out, tiling = (
        x.new_empty(_shape_of(x, weight, stride, is_padded)),
        tiling_for(x, conv.square_tiling(x.shape[4])),
    )
    moments = conv.moments_for(out.flatten(0, 1), len(weight), tiling) if takes_moments else None
    filters, padding = weight.permute(0, 2, 3, 4, 1).contiguous(), (0, 0) if is_padded else (1, 1)
    for clip, record in enumerate([None] * len(x) if moments is None else moments.chunk(len(x))):
        added = None if residual is None else residual[clip]
        conv.conv(x[clip], filters, dense(bias), padding, out[clip], record, tiling, added)
    return FeatureMap(out, None if moments is None else kernels().moments.coarsen(moments))


def _torch_conv(x: Tensor, weight: Tensor, stride: Stride, is_padded: bool) -> Tensor:
    channels, _, taps, high, wide = weight.shape
    clips, frames, height, width, depth = x.shape
    step = max(1, _MAX_ELEMENTS // (clips * height * width * max(depth, channels)) - taps + 1)
    step = max(1, step // stride[0]) * stride[0]
    pieces = [
        F.conv3d(
            x[:, start : start + step + taps - 1].permute(0, 4, 1, 2, 3),
            weight,
            stride=stride,
            padding=0 if is_padded else (0, high // 2, wide // 2),
        ).permute(0, 2, 3, 4, 1)
        for start in range(0, max(1, frames - taps + 1), step)
    ]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).contiguous()


@op(x=_CLIP, residual=_CLIP)
def _add_residual(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """In place."""
    for term in (bias, residual):
        if term is not None:
            x += term
    return x


@_add_residual.implementation("the kernel for a clip's bias and residual", has_kernels)
def _triton_add_residual(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    kernels().residual.add_residual(x, dense(bias), dense(residual))
    return x


def pixel_norm(
    x: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    length: float,
    silu: bool,
    out: Tensor,
    gains: Tensor | None = None,
) -> None:
    """Scale each pixel of `x + bias` to `length`, multiply by `gamma`, and write it or its SiLU to `out`.

    With `gains`, `out` is the fp16 input of `fp16_conv`.
    """
    channels = x.shape[-1]
    if gamma.shape != (channels,):
        raise shape_error("pixel_norm", "gamma", gamma, (channels,))
    for name, term in (("bias", bias), ("gains", gains)):
        if term is not None and term.shape != (channels,):
            raise shape_error("pixel_norm", name, term, (channels,))
    if out.shape != x.shape or not out.is_contiguous():
        raise ValueError(
            f"pixel_norm needs a contiguous out of shape {list(x.shape)}, "
            f"got {list(out.shape)} with strides {out.stride()}"
        )
    _pixel_norm(x, bias, gamma, length, silu, out, gains)


@op(x=_CLIP, out=_CLIP, writes="out")
def _pixel_norm(
    x: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    length: float,
    silu: bool,
    out: Tensor,
    gains: Tensor | None,
) -> None:
    dtype = torch.promote_types(x.dtype, torch.float32)
    value = x.to(dtype) if bias is None else x + bias.to(dtype)
    value = F.normalize(value, dim=-1).mul_(gamma.to(dtype) * length)
    value = F.silu(value, inplace=True) if silu else value
    out.copy_(value if gains is None else value.mul_(gains))


def _suits_norm_kernel(x: Tensor, bias: Tensor | None, gamma: Tensor, *rest: Any) -> bool:
    """Under autocast, `gamma` stays in fp32."""
    out, gains = rest[2:]
    if len(gamma) > _MAX_NORM_CHANNELS or gamma.device != x.device:
        return False
    return gamma.dtype in (x.dtype, torch.float32) and has_kernels(x, bias, out if gains is None else gains)


@_pixel_norm.implementation("the kernel for each pixel's norm", _suits_norm_kernel)
def _triton_pixel_norm(
    x: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    length: float,
    silu: bool,
    out: Tensor,
    gains: Tensor | None,
) -> None:
    terms = dense(bias), gamma.contiguous(), length, silu
    kernels().pixel_norm.pixel_norm(x.contiguous(), *terms, out, dense(gains))


def pixel_norm_gradients(x: Tensor, gamma: Tensor, length: float, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Those of `x` and `gamma`, from that of `pixel_norm`'s SiLU. The second is in fp32 or fp64."""
    if gamma.shape != x.shape[-1:]:
        raise shape_error("pixel_norm_gradients", "gamma", gamma, x.shape[-1:])
    if gradient.shape != x.shape:
        raise shape_error("pixel_norm_gradients", "gradient", gradient, x.shape)
    return _norm_gradients(x, gamma, length, gradient)


@op(x=_CLIP, gradient=_CLIP)
def _norm_gradients(x: Tensor, gamma: Tensor, length: float, gradient: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=dtype)
    inverse, gain = 1 / norm.clamp_min(_MIN_SQUARES**0.5), gamma.to(dtype) * length
    unit = x * inverse
    before_silu = torch.ops.aten.silu_backward(gradient.to(dtype), unit * gain)
    products = before_silu * unit
    along = (products @ gain)[..., None] * (norm > _MIN_SQUARES**0.5)
    of_x = before_silu.mul_(gain).addcmul_(unit, along, value=-1).mul_(inverse)
    return of_x.to(x.dtype), products.flatten(0, -2).sum(0) * length


def _suits_gradients_kernel(x: Tensor, gamma: Tensor, length: float, gradient: Tensor) -> bool:
    return _suits_norm_kernel(x, None, gamma, length, True, gradient, None)


@_norm_gradients.implementation("the kernel for the gradients of each pixel's norm", _suits_gradients_kernel)
def _triton_norm_gradients(
    x: Tensor, gamma: Tensor, length: float, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    tensors = x.contiguous(), gamma.contiguous()
    return kernels().pixel_norm.pixel_norm_gradients(*tensors, length, gradient.contiguous())


class Padding(NamedTuple):
    """Copies of the first and of the last frame, and one pixel around each frame."""

    before: int
    after: int
    # Zeros are left to the convolution, which gets them for free.
    mode: Literal["zeros", "replicate", "reflect"]

    @property
    def margin(self) -> int:
        return int(self.mode != "zeros")


class Activation(NamedTuple):
    """`silu(rms_norm(x + bias) × gain + shift)`. `gain` and `shift` have one row, or one for each clip."""

    eps: float
    bias: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None


def pad_clip(x: Tensor, padding: Padding, activation: Activation | None = None) -> Tensor:
    """A convolution's input in one pass: `x` or its activation, padded."""
    clips, _, height, width, channels = x.shape
    eps, bias, gain, shift = activation or (None,) * 4
    if bias is not None and bias.shape != (channels,):
        raise shape_error("pad_clip", "bias", bias, (channels,))
    for name, term in (("gain", gain), ("shift", shift)):
        if term is not None and term.shape not in ((1, channels), (clips, channels)):
            raise shape_error("pad_clip", name, term, (1, channels), (clips, channels))
    if padding.mode == "reflect" and min(height, width) < 2:
        raise ValueError(f"pad_clip needs frames of at least 2×2 pixels to reflect, got {height}×{width}")
    return _pad_clip(x, bias, gain, shift, eps, *padding)


@op(x=_CLIP, gain=_CLIP[:1], shift=_CLIP[:1])
def _pad_clip(
    x: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float | None,
    before: int,
    after: int,
    mode: Any,
) -> Tensor:
    padding, (frames, height, width) = Padding(before, after, mode), x.shape[1:4]
    out, margin = _empty_padded(x, padding), padding.margin
    own = out[:, before : before + frames]
    values = x if eps is None else _activated(x, Activation(eps, bias, gain, shift))
    own[:, :, margin : margin + height, margin : margin + width] = values
    inward = 2 if mode == "reflect" else 1
    for axis in (2, 3) if margin else ():
        own.select(axis, 0).copy_(own.select(axis, inward))
        own.select(axis, -1).copy_(own.select(axis, -1 - inward))
    out[:, :before] = own[:, :1]
    out[:, before + frames :] = own[:, -1:]
    return out


@_pad_clip.implementation(
    "the kernel that pads a clip",
    lambda x, *rest: x.shape[4] <= _MAX_NORM_CHANNELS and has_kernels(x, *rest[:3]),
)
def _triton_pad_clip(x: Tensor, *rest: Any) -> Tensor:
    *terms, eps, before, after, mode = rest
    out = _empty_padded(x, Padding(before, after, mode))
    kernels().pixel_norm.pad_clip(x.contiguous(), *map(dense, terms), eps, before, mode == "reflect", out)
    return out


def _empty_padded(x: Tensor, padding: Padding) -> Tensor:
    (clips, frames, height, width, channels), border = x.shape, 2 * padding.margin
    frames += padding.before + padding.after
    return x.new_empty((clips, frames, height + border, width + border, channels))


def _activated(x: Tensor, activation: Activation) -> Tensor:
    eps, bias, gain, shift = activation
    value = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    if bias is not None:
        value += bias
    squares = torch.linalg.vector_norm(value, dim=4, keepdim=True).square_()
    value *= squares.div_(x.shape[4]).add_(eps).clamp_(min=_MIN_SQUARES / x.shape[4]).rsqrt_()
    if gain is not None:
        value *= gain[:, None, None, None]
    if shift is not None:
        value += shift[:, None, None, None]
    return F.silu(value, inplace=True)
