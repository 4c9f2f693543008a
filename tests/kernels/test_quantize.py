import math

import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops import fp8
from surestep.ops.backend import has_tma
from surestep.utils.metrics import distance

# Three bits of mantissa give a relative error of at most 1/16, and of 0.026 on average.
ROUNDING = 0.035


@pytest.fixture(autouse=True)
def fit_gpu(kernel_device, dtype):
    if dtype == torch.float32 or (
        kernel_device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9)
    ):
        pytest.skip("FP8 matmuls are for half precision, from Ada on")


def dequantized(quantized):
    return quantized.values.double() * quantized.scales[..., None]


def assert_quantized(quantized, expected):
    """Each row by itself, and with its largest magnitude at the top of the range."""
    assert torch.allclose(quantized.scales.double() * 448, expected.abs().amax(-1), rtol=1e-2)
    assert (
        distance(dequantized(quantized) / quantized.scales[..., None], expected / quantized.scales[..., None])
        < ROUNDING
    )


@pytest.mark.parametrize(("plain", "raw"), [(48, 0), (0, 80), (3072, 12288), (18432, 0)])
def test_rows_of_any_size_are_quantized(plain, raw, draw, launches):
    sizes = draw(2, 3, 1).sign() * draw(1).new_tensor([1e-3, 1, 5e3])[:, None]
    x, before = (draw(2, 3, width) * sizes if width else None for width in (plain, raw))
    parts = [x.double()] if plain else []
    parts += [F.gelu(before.double(), approximate="tanh")] if raw else []
    assert_quantized(ops.quantize(x, before), torch.cat(parts, 2))
    assert launches == ["quantize"]


def test_zeros_stay_zeros(draw):
    assert not dequantized(ops.quantize(0 * draw(2, 32))).any()


def test_the_norms_quantize_in_their_own_pass(draw, launches):
    x, update, (gamma, beta), term = draw(2, 5, 48), draw(2, 5, 48), draw(2, 48), draw(2, 1, 48)
    expected = F.layer_norm(x.double() + update, (48,), gamma.double(), beta.double(), 1e-5)
    assert_quantized(ops.layer_norm(x, gamma, beta, 1e-5, update, out_format=ops.FP8)[1], expected)
    joint = ops.Quantized.empty((2, 8, 48), x)
    ops.adaptive_norm(x, ops.Norm(gamma, beta, 1e-5), term, term, update, out=joint[:, 3:])
    assert_quantized(joint[:, 3:], expected * (1 + term.double()) + term)
    assert launches == ["layer_norm", "adaptive_norm"]


@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (131, 320), (7, 640)])
def test_matmuls(rows, depth, draw, dtype, launches, kernel_device):
    x, weight = ops.quantize(draw(rows + 1, depth))[1:], ops.quantize(draw(160, depth, scale=depth**-0.5))
    bias, tolerance = draw(160), 2e-3 if dtype == torch.float16 else 8e-3
    expected = F.linear(dequantized(x), dequantized(weight), bias.double())
    assert distance(ops.linear(x, weight, bias), expected) < tolerance
    for out in (bias.new_zeros(rows, 160), bias.new_zeros(rows, 320)[:, 160:]):
        ops.linear_into(out, x, weight, bias)
        assert distance(out, expected) < tolerance
    value, gate = expected.chunk(2, 1)
    assert distance(ops.geglu(x, weight, bias), value * F.gelu(gate)) < tolerance
    assert ("geglu" in launches) == has_tma(kernel_device)


@pytest.mark.parametrize(("frames", "joined", "spike"), [(1, 0, 1), (1, 16, 3e3), (3, 0, 3e3)])
def test_group_norm_quantizes_without_saturating(frames, joined, spike, draw, launches):
    """A spike is the worst case for the bound: it holds nearly all of its group's variance."""
    x, (gamma, beta), time = draw(6, 9, 11, 48, mean=20), draw(2, 48), draw(6, 48)
    x[4, 3, 5, 40] += spike
    clips = (x.double() + time[:, None, None]).view(6 // frames, -1, 48).mT
    expected = F.group_norm(clips, 6, gamma.double(), beta.double()).mT.reshape(x.shape)
    first, second = (ops.FeatureMap(part.contiguous()) for part in x.split([48 - joined, joined], 3))
    options = {"time": time, "frames": frames, "joined": second if joined else None}
    result = ops.group_norm(first, gamma, beta, 6, 1e-5, out_format=ops.FP8, **options)
    peaks, limits = expected.abs().reshape(6 // frames, -1).amax(1), 448 * result.scales.view(-1, frames)
    assert (limits == limits[:, :1]).all()
    assert (peaks < 1.001 * limits[:, 0]).all() and (limits[:, 0] < 16 * peaks).all()
    assert distance(dequantized(result), expected) < ROUNDING
    assert launches[-2:] == ["merge_moments", "affine"]


# Past one tile of pixels and of channels; a filter that ends within a step; nothing beside or above a pixel.
@pytest.mark.parametrize("shape", [(4, 5, 7, 48, 336), (2, 1, 3, 16, 16), (2, 4, 1, 320, 272)])
@pytest.mark.parametrize("frames", [None, 2])
def test_convolutions(shape, frames, draw, dtype, launches, kernel_device):
    *grid, depth, channels = shape
    samples, taps = grid[0], (3, 1, 1) if frames else (1, 3, 3)
    sizes = torch.arange(1, samples + 1, device=draw(1).device).view(-1, 1, 1, 1)
    x = fp8.quantize_images(draw(*grid, depth) * sizes, frames or 1)
    weight = ops.quantize(draw(channels, math.prod(taps) * depth, scale=(3 * depth) ** -0.5))
    bias, residual, frame_scale = (
        draw(channels),
        draw(*grid, channels),
        draw(samples).float() if frames else None,
    )
    clips, filters = (
        dequantized(x).unflatten(0, (-1, frames or 1)),
        dequantized(weight).view(channels, *taps, depth),
    )
    expected = (
        F.conv3d(clips.movedim(4, 1), filters.movedim(4, 1), padding="same").movedim(1, 4).flatten(0, 1)
    )
    tolerance = 2e-3 if dtype == torch.float16 else 8e-3
    assert distance(ops.fp8_conv(x, weight, None, frames=frames).values, expected) < tolerance
    expected = (expected + bias) * (frame_scale.view(-1, 1, 1, 1) if frames else 1) + residual
    result = ops.fp8_conv(x, weight, bias, residual, frame_scale, frames=frames)
    assert distance(result.values, expected) < tolerance
    assert ("fp8_conv" in launches) == has_tma(kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 127, 256])
def test_a_deep_matmul_of_few_rows(rows, draw):
    """Qwen-Image's second feed-forward layer, on a short prompt."""
    x, weight, bias = ops.quantize(draw(rows, 12288)), ops.quantize(draw(3072, 12288, scale=0.01)), draw(3072)
    expected = F.linear(dequantized(x), dequantized(weight), bias.double())
    assert distance(ops.linear(x, weight, bias), expected) < ROUNDING / 2
