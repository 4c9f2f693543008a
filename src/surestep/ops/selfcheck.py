"""Check each kernel against its PyTorch reference in float64, on this machine."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep import ops
from surestep.errors import one_line
from surestep.ops.backend import HALVES, small_images, tf32_in_fp16, why_no_kernels
from surestep.ops.clips import Activation, Padding, pad_clip
from surestep.ops.conv import im2col
from surestep.ops.fp8 import has_fp8_matmuls, quantize_images
from surestep.ops.op import checking
from surestep.ops.quantized_attention import Span, normed_attention, quantized_attention
from surestep.utils import hadamard
from surestep.utils.metrics import distance
from surestep.utils.tolerances import tolerance


class KernelCheck(NamedTuple):
    name: str
    dtype: torch.dtype
    distance: float
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.distance <= tolerance("op", self.dtype)


def _normed(image: ops.FeatureMap, gamma: Tensor) -> Tensor:
    """The image beside its norm, which shows whether the moments that came with it are right."""
    norm = ops.group_norm(image, gamma, gamma, 8, 1e-5, silu=True)
    return torch.cat([image.values / image.values.abs().max(), norm / norm.abs().max()])


def _modulated(x: Tensor, gradient: Tensor, terms: Tensor) -> Tensor:
    """The result and every gradient."""
    gain, shift = terms.to(torch.promote_types(terms.dtype, torch.float32))
    results = ops.modulate(x, gain, shift), *ops.modulation_gradients(x, gain, shift, gradient), gradient
    ops.unmodulate(x, gain, shift, gradient, gain[:, 0, 0, 0], shift[:, 0, 0, 0])
    return torch.cat([result.flatten() for result in results])


def _adaptive_normed(x: Tensor, update: Tensor, term: Tensor, gamma: Tensor) -> Tensor:
    norm = ops.Norm(gamma, gamma, 1e-6)
    return torch.cat([*ops.adaptive_norm(x, norm, term, term, update, term), ops.gated_sum(x, update, term)])


def _rms_normed(x: Tensor, update: Tensor, term: Tensor, gamma: Tensor) -> Tensor:
    norm = ops.Norm(gamma, None, 1e-6)
    return torch.cat(ops.adaptive_rms_norm(x, norm, term, term, update, term, update_norm=norm))


def _head_normed(x: Tensor, gamma: Tensor, table: Tensor) -> Tensor:
    ops.head_norm(x, 32, ops.Norm(gamma, None, 1e-6), (table, table))
    return x


def _split_head_normed(x: Tensor, gamma: Tensor, tables: Tensor) -> Tensor:
    ops.head_norm(x, 32, ops.Norm(gamma, None, 1e-6), (tables[0], tables[1]), split=True)
    return x


def _normed_by_pixel(x: Tensor, gamma: Tensor) -> Tensor:
    out = torch.empty_like(x)
    ops.pixel_norm(x, gamma, gamma, 8.0, True, out)
    of_x, of_gamma = ops.pixel_norm_gradients(x, gamma, 8.0, x.flip(1))
    return torch.cat([out.flatten(), of_x.flatten(), of_gamma])


def _normed_in_thirds(x: Tensor, gamma: Tensor) -> Tensor:
    ops.pixel_norm(x, gamma, gamma, 8.0, True, out := torch.empty_like(x))
    return out


def _matmuls(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = x.new_empty((len(x), len(weight)))
    ops.linear_into(out, x, weight, bias)
    return torch.cat([ops.add_linear(out, x, weight), ops.linear_gelu(x, weight, bias)])


def _in_fp8(matmul: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """On numbers that FP8 holds exactly. A GPU without its matmuls takes the usual way."""
    operands = [tensor.round().clamp(-2, 2) for tensor in (x, weight)]
    quantizes = x.is_cuda and has_fp8_matmuls(x.device, x.dtype)
    rows, matrix = map(ops.quantize, operands) if quantizes else operands
    return matmul(rows, matrix, bias)


def _in_int8(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """On numbers that INT8 holds exactly once they are rotated, and half precision before."""
    levels = [
        tensor.round().clamp(-1, 1).index_fill_(1, x.new_zeros(1).long(), 1) / 4 for tensor in (x, weight)
    ]
    rows: Any
    matrix: Any
    rows, matrix = map(hadamard.rotate, levels)
    if x.dtype in HALVES and not why_no_kernels(x.device):
        rows, matrix = (ops.quantize(tensor, None, ops.INT8) for tensor in (rows, matrix))
    results = (ops.linear(rows, matrix, bias, few_rows=are_few) for are_few in (False, True))
    return torch.cat([*results, ops.geglu(rows, matrix, bias)], 1)


def _convolved_in_fp8(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As `_in_fp8`."""
    x, weight = (tensor.round().clamp(-2, 2) for tensor in (x, weight))
    if x.is_cuda and has_fp8_matmuls(x.device, x.dtype) and ops.has_fp8_convolutions(x.device):
        rows, filters = quantize_images(x, 1), ops.quantize(weight.movedim(1, 3).flatten(1))
        return ops.fp8_conv(rows, filters, bias).values
    return ops.conv(x, weight, bias).values


def _in_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@tf32_in_fp16(True)
def _convolved_in_fp16(*tensors: Tensor) -> Tensor:
    """An image or a clip, after its norm. A GPU without that kernel takes the usual way."""
    x, weight, gamma, bias = map(_in_fp32, tensors)
    gains = ops.fp16_gains(weight, gamma)
    if x.dim() == 4:
        hidden = ops.group_norm(ops.FeatureMap(x), gamma, gamma, 8, 1e-5, gains=gains)
    else:
        hidden = x.new_empty(x.shape, dtype=None if gains is None else torch.float16)
        ops.pixel_norm(x, None, gamma, 8.0, True, hidden, gains)
    if gains is not None:
        return ops.fp16_conv(ops.Gained(hidden, gains), weight, bias).values
    return (ops.conv if x.dim() == 4 else ops.conv_over_clip)(hidden, weight, bias).values


@tf32_in_fp16(True)
def _attended_in_fp16(*tensors: Tensor) -> Tensor:
    q, k, v = map(_in_fp32, tensors)
    return ops.attention(q, k, v, heads=1)


def _attended_in_8_bits(q: Tensor, v: Tensor) -> Tensor:
    """On numbers that 8 bits hold exactly. Each query picks itself among the keys, and their means are 0."""
    q, v = (torch.cat([signs, -signs], 1) for signs in (q.sign().add(0.5).sign() * 2, v.sign()))
    return quantized_attention(q, q, v, heads=2)


def _normed_and_attended_in_8_bits(q: Tensor, v: Tensor, gamma: Tensor) -> Tensor:
    """As above. The keys match only after their norm, and only RoPE tells each from its twin."""
    q, v, gamma = (each.sign().add(0.5).sign() for each in (q, v, gamma))
    joint = torch.cat([torch.cat([q, q * gamma * 3, sign * v], 2) for sign in (1, -1)], 1)
    sines = torch.cat([q.new_full((q.shape[1], 128), sign) for sign in (1, -1)])
    norms = ops.Norm(gamma * 2, None, 1e-6), ops.Norm(gamma.abs() * 2, None, 1e-6)
    return normed_attention(joint, [Span(len(sines), *norms, (sines * 0, sines))], heads=2)


_CLIP = (2, 3, 4, 6, 64)
_IMAGE, _FILTER, _TOKENS = (2, 5, 7, 64), (128, 64, 3, 3), (2, 35, 64)
_CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "group norm": (lambda x, g: _normed(ops.FeatureMap(x), g), [_IMAGE, (64,)]),
    "group norm in one launch": (
        small_images(True)(lambda x, g: _normed(ops.FeatureMap(x), g)),
        [_IMAGE, (64,)],
    ),
    "bias and residual": (lambda x, r, g: _normed(ops.finish(x, g, r), g), [_IMAGE, _IMAGE, (64,)]),
    "layer norm": (
        lambda x, u, g: torch.cat(ops.layer_norm(x, g, g, 1e-5, u, g, g)),
        [_TOKENS, _TOKENS, (64,)],
    ),
    "convolution": (lambda x, w, g: _normed(ops.conv(x, w, g), g), [_IMAGE, _FILTER, (128,)]),
    "convolution of a small image": (
        small_images(True)(lambda x, w, g: _normed(ops.conv(x, w, g), g)),
        [_IMAGE, _FILTER, (128,)],
    ),
    "convolution in FP8": (_convolved_in_fp8, [_IMAGE, _FILTER, (128,)]),
    "fp32 convolution in fp16": (_convolved_in_fp16, [_IMAGE, _FILTER, (64,), (128,)]),
    "fp32 convolution of a clip in fp16": (
        _convolved_in_fp16,
        [(1, 4, 3, 5, 32), (96, 32, 3, 3, 3), (32,), (96,)],
    ),
    "convolution of few pixels": (im2col, [_IMAGE]),
    "convolution over frames": (
        lambda x, w, g: _normed(ops.conv_over_frames(x, w, g, 2, x), g),
        [_IMAGE, (64, 64, 3, 1, 1), (64,)],
    ),
    "convolution of a clip": (
        lambda x, w, g: ops.conv_over_clip(x, w, g, takes_moments=True).values,
        [(1, 4, 3, 5, 32), (96, 32, 3, 3, 3), (96,)],
    ),
    "convolution of frames in pairs": (
        lambda x, w, g: ops.conv_over_clip(x, w, g).values,
        [(1, 4, 3, 5, 32), (96, 32, 3, 3, 3), (96,)],
    ),
    "convolution to a few channels": (ops.thin_conv, [_CLIP, (3, 64, 3, 3, 3), (3,)]),
    "bias and residual of a clip": (
        lambda x, w, g: ops.conv_over_clip(x, w, g, x).values,
        [_CLIP, (64, 64, 1, 3, 3), (64,)],
    ),
    "upsampling": (lambda x, w, g: _normed(ops.upsample_conv(x, w, g), g), [_IMAGE, _FILTER, (128,)]),
    "upsampling by cuDNN": (
        lambda x, w, g: ops.upsample_conv(x, w, g).values,
        [_IMAGE, (24, 64, 3, 3), (24,)],
    ),
    "group norm of a clip": (
        lambda x, g: torch.cat(ops.group_affine(ops.FeatureMap(x), g, g, 8, 1e-5, g, 2)),
        [_IMAGE, (64,)],
    ),
    "statistics of a clip": (
        lambda x: torch.cat(ops.group_statistics(ops.take_moments(x), 64, 8)),
        [_IMAGE],
    ),
    "modulation of a clip": (_modulated, [_CLIP, _CLIP, (2, 2, 3, 2, 3, 64)]),
    "norm of each pixel": (_normed_by_pixel, [_CLIP, (64,)]),
    "norm of each pixel, in thirds": (_normed_in_thirds, [(2, 3, 4, 6, 96), (96,)]),
    "padding of a clip": (
        lambda x, b, g: pad_clip(x, Padding(1, 1, "reflect"), Activation(1e-8, b, g, g)),
        [_CLIP, (64,), (2, 64)],
    ),
    "adaptive norm": (_adaptive_normed, [_TOKENS, _TOKENS, (2, 1, 64), (64,)]),
    "head norm and RoPE": (_head_normed, [_TOKENS, (32,), (35, 32)]),
    "head norm and split RoPE": (_split_head_normed, [_TOKENS, (64,), (2, 2, 35, 2, 16)]),
    "adaptive RMSNorm": (_rms_normed, [_TOKENS, _TOKENS, (2, 1, 64), (64,)]),
    "SwiGLU": (ops.swiglu, [_TOKENS, _TOKENS]),
    "GEGLU": (ops.geglu, [(70, 64), (144, 64), (144,)]),
    "GEGLU in FP8": (partial(_in_fp8, ops.geglu), [(70, 64), (144, 64), (144,)]),
    "blend": (ops.blend, [_TOKENS, _TOKENS, (2,)]),
    "gate": (ops.gate, [_TOKENS]),
    "attention to a prompt": (partial(ops.attention, heads=2, few_keys=True), [_TOKENS] * 3),
    "attention over frames": (partial(ops.attention, heads=1, lanes=5), [_TOKENS] * 3),
    "self-attention": (partial(ops.attention, heads=2), [_TOKENS] * 3),
    "attention in 8 bits": (_attended_in_8_bits, [(1, 35, 256)] * 2),
    "norm and RoPE in 8 bits": (_normed_and_attended_in_8_bits, [(1, 9, 256), (1, 9, 256), (256,)]),
    "matmuls": (_matmuls, [(19, 64), (48, 64), (48,)]),
    "matmul in FP8": (partial(_in_fp8, ops.linear), [(19, 64), (48, 64), (48,)]),
    "matmuls in INT8": (_in_int8, [(19, 256), (96, 256), (96,)]),
    "wide attention": (partial(ops.attention, heads=1), [(1, 19, 512)] * 3),
    "fp32 attention in fp16": (_attended_in_fp16, [(1, 19, 512)] * 3),
}


def check_kernels(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> Iterator[KernelCheck]:
    generator = torch.Generator().manual_seed(0)
    for name, (function, shapes) in _CASES.items():
        for dtype in dtypes:
            inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
            try:
                with checking(False):  # Or the reference would stand in for a faulty implementation.
                    result = function(*(tensor.to(device, copy=True) for tensor in inputs))
            except Exception as error:
                yield KernelCheck(name, dtype, float("nan"), one_line(error))
            else:
                yield KernelCheck(name, dtype, distance(result, function(*(t.double() for t in inputs))))
