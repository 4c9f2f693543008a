"""A 3×3 convolution of an image doubled by nearest neighbours, at 4/9 of the work.

Each of the four pixels that a source pixel becomes (its phase) sees only 2×2 source pixels.
"""

import torch
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels, shape_error
from surestep.ops.conv import (
    IMAGE_TILING,
    RACE_IMAGE,
    WIDE_CHANNELS,
    bias_is_free,
    conv,
    has_conv_kernel,
    suits_images,
    tiling_for,
    torch_conv,
    with_moments,
)
from surestep.ops.forms import IMAGE, SAMPLES
from surestep.ops.op import op
from surestep.ops.values import FeatureMap, dense


def upsample_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> FeatureMap:
    if weight.shape[1:] != (x.shape[3], 3, 3):
        raise shape_error("upsample_conv", "weight", weight, (len(weight), x.shape[3], 3, 3))
    if bias is not None and bias.shape != weight.shape[:1]:
        raise shape_error("upsample_conv", "bias", bias, weight.shape[:1])
    return _upsample_conv(x, weight, bias)


@op(x=IMAGE)
def _upsample_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> FeatureMap:
    # Deriving filters would cost more than it saves. A kernel does that quickly for all but wide layers.
    if 2 * x.shape[:3].numel() < len(weight) and (len(weight) >= WIDE_CHANNELS or not has_kernels(x)):
        samples, height, width, channels = x.shape
        doubled = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        return conv(doubled.reshape(samples, 2 * height, 2 * width, channels), weight, bias)
    early_bias = None
    if bias is not None and bias_is_free(x):
        early_bias, bias = bias.repeat(4), None
    filters = _phase_filters(weight).flatten(0, 1).permute(0, 3, 1, 2)
    return FeatureMap(_weave(torch_conv(x, filters, early_bias, (1, 1), (1, 1)), bias))


@_upsample_conv.implementation(
    "the kernel for an upsampler's convolution",
    lambda x, weight, bias: suits_images(x, weight) and has_conv_kernel(x, weight, bias, None),
    race_on=lambda noise: (noise(*RACE_IMAGE)[:1], noise(256, 3, 3, 256).movedim(3, 1), noise(256)),
)
def _triton_upsample_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> FeatureMap:
    (samples, height, width, _), kernel = x.shape, kernels().conv
    filters, out = _phase_filters(weight), x.new_empty((samples, 2 * height, 2 * width, len(weight)))
    tiling = tiling_for(x, IMAGE_TILING)
    moments = kernel.moments_for(x, len(weight), tiling, phases=4)
    for phase in range(4):
        down, across = divmod(phase, 2)
        place, padding = out[:, down::2, across::2], (1 - down, 1 - across)
        kernel.conv(x, filters[phase], dense(bias), padding, place, moments, tiling, phase=(phase, 4))
    return with_moments(out, moments)


@op(weight=(8,))
def _phase_filters(weight: Tensor) -> Tensor:
    """From [out, in, 3, 3] to [4, out, 2, 2, in]."""
    taps = weight.permute(2, 3, 0, 1).to(
        torch.promote_types(weight.dtype, torch.float32), memory_format=torch.contiguous_format
    )
    filters = weight.new_empty((2, 2, weight.shape[0], 2, 2, weight.shape[1]))
    for y, row in enumerate(_merge_taps(taps)):
        for x, merged in enumerate(_merge_taps(row)):
            filters[y // 2, x // 2, :, y % 2, x % 2] = merged
    return filters.flatten(0, 1)


@_phase_filters.implementation("the kernel for an upsampler's filters", has_kernels)
def _triton_phase_filters(weight: Tensor) -> Tensor:
    is_dense = weight.is_contiguous(memory_format=torch.channels_last)
    return kernels().upsample.phase_filters(weight if is_dense else weight.contiguous())


def _merge_taps(taps: Tensor) -> tuple[Tensor, ...]:
    """Along one axis: the first phase's two taps, then the second's."""
    first, middle, last = taps
    return first, middle + last, first + middle, last


@op(phases=(SAMPLES, 3, 4))
def _weave(phases: Tensor, bias: Tensor | None) -> Tensor:
    """From [samples, h + 1, w + 1, 4 × channels] to [samples, 2 h, 2 w, channels]."""
    out = _empty_output(phases)
    samples, height, width, channels = len(phases), phases.shape[1] - 1, phases.shape[2] - 1, out.shape[3]
    # The lower and right phases look one pixel further, so they are read one row or column on.
    pixel, row = 4 * channels, 4 * channels * (width + 1)
    shape = (samples, height, 2, width, 2, channels)
    woven = phases.as_strided(
        shape, (row * (height + 1), row, row + 2 * channels, pixel, pixel + channels, 1)
    )
    torch.add(woven, 0 if bias is None else bias, out=out.view(shape))
    return out


@_weave.implementation("the kernel for an upsampler's phases", has_kernels)
def _triton_weave(phases: Tensor, bias: Tensor | None) -> Tensor:
    return kernels().upsample.weave(phases, dense(bias), _empty_output(phases))


def _empty_output(phases: Tensor) -> Tensor:
    samples, rows, columns, channels = phases.shape
    return phases.new_empty((samples, 2 * rows - 2, 2 * columns - 2, channels // 4))
