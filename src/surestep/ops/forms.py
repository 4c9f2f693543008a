"""The form of an op's call, and a small random call of the same form.

A form is all that may select code: which arguments are given, their dtypes, channels and layouts, and which
axes broadcast. It leaves out the sizes that follow the input.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.ops.values import FORMATS, FeatureMap, Quantized

# The small lengths of a tensor's first axes, or a small value for a count. A length or count of 1 is kept.
Sizes = tuple[int, ...] | int
SAMPLES, FRAMES = 4, 2
IMAGE, TOKENS = (SAMPLES, 3, 5), (SAMPLES, 18)
MATMUL: dict[str, Any] = {"x": (19, 64), "weight": (48, 64), "bias": (48,), "out": (19, 48)}
_ALIGNMENT = 16


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Quantized(NamedTuple):
    values: _Layout
    scales: _Layout
    dtype: torch.dtype


def form_of(value: Any, sizes: Sizes = ()) -> Hashable:
    if isinstance(sizes, int):
        return sizes if value and value > 1 else value
    if isinstance(value, Tensor):
        return _layout_of(value, sizes)
    if isinstance(value, Quantized):
        return _Quantized(_layout_of(value.values, sizes), _layout_of(value.scales, sizes), value.dtype)
    if isinstance(value, FeatureMap):
        return FeatureMap(_layout_of(value.values, sizes), value.moments is not None)  # type: ignore[arg-type]
    return tuple(form_of(item, sizes) for item in value) if isinstance(value, tuple) else value


def example_of(form: Any, generator: torch.Generator, is_weight: bool = False) -> Any:
    """On the generator's device. A weight keeps its input's magnitude, so that a lost bias shows."""
    if isinstance(form, _Layout):
        return _noise(form, generator, math.prod(form.shape[1:]) ** -0.5 if is_weight else 1)
    if isinstance(form, _Quantized):
        values, scales = _noise(form.values, generator, 32), _noise(form.scales, generator, 0.3).exp_()
        scales /= 32 * (values.shape[1] ** 0.5 if is_weight else 1)
        if values.dim() == 4 and len(values) > 1:  # The frames of a clip share their scale.
            scales.copy_(scales[::FRAMES].repeat_interleave(FRAMES, 0))
        return Quantized(values, scales, form.dtype)
    if isinstance(form, FeatureMap):
        from surestep.ops.moments import moments_on_cpu  # Its file defines an op.

        values = example_of(form.values, generator)
        return FeatureMap(values, moments_on_cpu(values).to(values.device) if form.moments else None)
    return tuple(example_of(item, generator) for item in form) if isinstance(form, tuple) else form


def in_fp32_on_cpu(value: Any) -> Any:
    """A copy, for the reference."""
    if isinstance(value, Tensor):
        return value.to(torch.float32, copy=True).cpu()
    if isinstance(value, Quantized):
        return Quantized(value.values.to("cpu", copy=True), in_fp32_on_cpu(value.scales), torch.float32)
    if isinstance(value, FeatureMap):
        return FeatureMap(in_fp32_on_cpu(value.values))
    return tuple(map(in_fp32_on_cpu, value)) if isinstance(value, tuple) else value


def _layout_of(tensor: Tensor, sizes: tuple[int, ...]) -> _Layout:
    """The axes keep their order in memory. So do the gaps between them, as in a slice of a wider tensor."""
    lengths, real_strides = tensor.shape, tensor.stride()
    shape = [small if length > 1 else length for length, small in zip(lengths, sizes, strict=False)]
    shape += lengths[len(shape) :]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    span = small_span = 1
    for axis in sorted(range(len(shape)), key=real_strides.__getitem__):
        if lengths[axis] > 1 and real_strides[axis]:
            is_kept = span == small_span
            strides[axis] = (
                real_strides[axis] if is_kept else small_span * (2 if real_strides[axis] > span else 1)
            )
            span, small_span = real_strides[axis] * lengths[axis], strides[axis] * shape[axis]
        elif lengths[axis] > 1:
            strides[axis] = 0
    offset = int(tensor.data_ptr() % _ALIGNMENT > 0)
    return _Layout(tensor.dtype, tuple(shape), tuple(strides), offset)


def _noise(layout: _Layout, generator: torch.Generator, deviation: float) -> Tensor:
    dtype, shape, strides, offset = layout
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    drawn = torch.empty(length, dtype=torch.float32 if dtype in FORMATS else dtype, device=generator.device)
    drawn.normal_(0, deviation, generator=generator)
    if dtype in FORMATS:
        drawn.clamp_(-FORMATS[dtype].largest, FORMATS[dtype].largest)
    return drawn.to(dtype).as_strided(shape, strides, offset)
