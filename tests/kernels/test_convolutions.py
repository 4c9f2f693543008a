from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops.backend import has_tma, small_images


def conv_in_float64(x, weight, bias, **settings):
    out = F.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), bias.double(), padding=1, **settings)
    return out.permute(0, 2, 3, 1)


@pytest.fixture
def assert_image(assert_close):
    """The values are right, and so is a norm from the moments that came with them."""

    def assert_image(image, expected):
        assert_close(image.values, expected)
        ones = image.values.new_ones(expected.shape[3])
        normed = F.group_norm(expected.permute(0, 3, 1, 2).contiguous(), 4).permute(0, 2, 3, 1)
        assert_close(ops.group_norm(image, ones, 0 * ones, 4, 1e-5), normed)

    return assert_image


# Smaller than a tile, one pixel past a tile, and whole tiles.
@pytest.mark.parametrize("size", [(2, 1, 3), (1, 17, 19), (1, 16, 32)])
def test_conv_with_residual(size, draw, assert_image, launches, own):
    x, weight, bias, residual = (
        draw(*size, 128),
        draw(256, 128, 3, 3, scale=0.03),
        draw(256),
        draw(*size, 256),
    )
    image = ops.conv(x, weight, bias, residual=residual)
    assert launches == ([own("conv"), "coarsen"] if own("conv") else ["moments"])
    assert_image(image, conv_in_float64(x, weight, bias) + residual.double())


def test_masked_loads_with_the_tiles_of_each_kind_of_gpu(dtype, draw, assert_image, launches, monkeypatch):
    if dtype == torch.float32:
        pytest.skip("fp32 has no such form")
    x, weight, bias = draw(1, 17, 3, 64), draw(128, 64, 3, 3, scale=0.04), draw(128)
    launch = import_module("surestep.kernels.launch")
    monkeypatch.setattr("surestep.ops.backend.uses_tma", False)
    for is_large in {False, x.is_cpu or launch.has_large_shared_memory(x.device)}:
        monkeypatch.setattr(launch, "has_large_shared_memory", lambda device, is_large=is_large: is_large)
        launches.clear()
        assert_image(ops.conv(x, weight, bias), conv_in_float64(x, weight, bias))
        assert launches[0] == "masked_conv"


@pytest.mark.parametrize(
    ("shape", "channels", "is_ours"),
    [((2, 3, 5), 128, True), ((1, 16, 16), 256, False), ((2, 16, 17), 256, True), ((2, 8, 34), 256, False)],
)
def test_small_images_have_moments_only_from_our_convolution(
    shape, channels, is_ours, draw, assert_close, launches, own, monkeypatch
):
    monkeypatch.setattr(import_module("surestep.ops.conv"), "_MANY_PIXELS", 512)
    x, weight, bias = draw(*shape, 64), draw(channels, 64, 3, 3, scale=0.04), draw(channels)
    residual, (gamma, beta) = draw(*shape, channels), draw(2, channels)
    with small_images(True):
        image = ops.conv(x, weight, bias, residual=residual)
        normed = ops.group_norm(image, gamma, beta, 32, 1e-5)
    kernel = is_ours and own("conv")
    assert launches == ([kernel, "merge_moments", "affine"] if kernel else ["residual", "small_norm"])
    expected = conv_in_float64(x, weight, bias) + residual.double()
    assert_close(image.values, expected)
    assert_close(
        normed, F.group_norm(expected.movedim(3, 1), 32, gamma.double(), beta.double()).movedim(1, 3)
    )


@pytest.mark.parametrize("upsamples", [False, True])
def test_a_wide_layer_on_few_pixels_is_a_matmul(upsamples, dtype, draw, assert_image, launches, monkeypatch):
    x, weight, bias = draw(2, 1, 3, 264), draw(40, 264, 3, 3, scale=0.02), draw(40)
    if dtype == torch.float32 or not has_tma(x.device):
        pytest.skip("this GPU or dtype keeps cuDNN")
    for name in ("conv", "upsample"):
        monkeypatch.setattr(import_module(f"surestep.ops.{name}"), "WIDE_CHANNELS", 40)
    image = (ops.upsample_conv if upsamples else ops.conv)(x, weight, bias)
    assert launches == ["im2col", "moments"]
    seen = x.repeat_interleave(2, 1).repeat_interleave(2, 2) if upsamples else x
    assert_image(image, conv_in_float64(seen, weight, bias))


def test_strided_conv(draw, assert_image):
    x, weight, bias = draw(2, 7, 9, 24), draw(40, 24, 3, 3, scale=0.07), draw(40)
    assert_image(ops.conv(x, weight, bias, (2, 2)), conv_in_float64(x, weight, bias, stride=2))


@pytest.mark.parametrize(("frames", "height", "channels"), [(1, 2, 32), (3, 27, 72), (2, 53, 320)])
def test_conv_over_frames(frames, height, channels, draw, assert_image, launches, own):
    x, residual = draw(2 * frames, height, 5, channels), draw(2 * frames, height, 5, channels)
    weight, bias = draw(channels, channels, 3, 1, 1, scale=(3 * channels) ** -0.5), draw(channels)
    scale = torch.linspace(0, 1, 2 * frames, device=x.device)
    image = ops.conv_over_frames(x, weight, bias, frames, residual, scale)
    assert launches == ([own("conv"), "coarsen"] if own("conv") else ["moments"])
    clips = x.double().unflatten(0, (2, frames)).permute(0, 4, 1, 2, 3)
    out = (
        F.conv3d(clips, weight.double(), bias.double(), padding=(1, 0, 0))
        .permute(0, 2, 3, 4, 1)
        .flatten(0, 1)
    )
    assert_image(image, out * scale.view(-1, 1, 1, 1) + residual.double())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("size", "channels"), [((2, 1, 1), 128), ((1, 17, 5), 128), ((2, 3, 7), 40)])
def test_upsample_conv(size, channels, layout, draw, assert_image, launches, own):
    x, bias = draw(*size, 64), draw(channels)
    weight = draw(channels, 64, 3, 3, scale=0.04).contiguous(memory_format=layout)
    image = ops.upsample_conv(x, weight, bias)
    is_own = own("conv") and channels == 128
    assert launches == ["phase_filters", *([own("conv")] * 4 + ["coarsen"] if is_own else ["weave"])]
    assert_image(image, conv_in_float64(x.repeat_interleave(2, 1).repeat_interleave(2, 2), weight, bias))
