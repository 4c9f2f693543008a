import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops.backend import small_images
from surestep.utils.metrics import distance


def group_norm_in_float64(x, gamma, beta, groups, frames=1):
    clips = x.double().reshape(len(x) // frames, -1, x.shape[3]).transpose(1, 2).contiguous()
    return F.group_norm(clips, groups, gamma.double(), beta.double(), 1e-5).transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize(
    ("shape", "groups", "frames"),
    [
        ((1, 1, 1, 32), 2, 1),  # one position
        ((3, 7, 11, 80), 8, 1),  # groups that straddle blocks of channels
        ((4, 3, 5, 96), 4, 2),  # statistics over a clip
        ((1, 37, 41, 6), 3, 1),  # many tiles, and channels that no vector load fits
    ],
)
def test_group_norm_with_bias_and_silu(shape, groups, frames, draw, assert_close, launches):
    x, time, (bias, gamma, beta) = draw(*shape), draw(shape[0], shape[3]), draw(3, shape[3])
    out = ops.group_norm(
        ops.FeatureMap(x), gamma, beta, groups, 1e-5, bias=bias, time=time, frames=frames, silu=True
    )
    biased = x.double() + bias.double() + time.double()[:, None, None]
    assert_close(out, F.silu(group_norm_in_float64(biased, gamma, beta, groups, frames)))
    assert launches == ["moments", "merge_moments", "affine"]


def test_group_norm_of_joined_images_with_a_group_across_the_seam(draw, assert_close):
    x, joined, gamma, beta = draw(2, 20, 21, 80, mean=2), draw(2, 20, 21, 16), draw(96), draw(96)
    out = ops.group_norm(ops.FeatureMap(x), gamma, beta, 4, 1e-5, joined=ops.FeatureMap(joined))
    assert_close(out, group_norm_in_float64(torch.cat([x, joined], 3), gamma, beta, 4))


@pytest.mark.parametrize(
    ("shape", "groups", "seam"),
    [
        ((1, 1, 1, 32), 2, None),  # one position
        ((3, 13, 11, 96), 8, None),  # more rows than a tile, and programs of 48 channels
        ((2, 3, 5, 70), 10, None),  # channels that no vector load fits
        ((2, 4, 4, 128), 2, None),  # the widest group
        ((2, 5, 5, 96), 4, 80),  # a group across the seam
    ],
)
def test_group_norm_of_small_images_in_one_launch(shape, groups, seam, draw, assert_close, launches):
    x, time, (bias, gamma, beta) = draw(*shape, mean=20), draw(shape[0], shape[3]), draw(3, shape[3])
    biased = x.double() + bias.double() + time.double()[:, None, None]
    expected = F.silu(group_norm_in_float64(biased, gamma, beta, groups))
    joined = seam and ops.FeatureMap(x[..., seam:])
    with small_images(True):
        options = {"bias": bias, "time": time, "silu": True, "overwrite": True, "joined": joined}
        assert_close(
            ops.group_norm(ops.FeatureMap(x[..., :seam]), gamma, beta, groups, 1e-5, **options), expected
        )
    assert launches == ["small_norm"]


def test_coarsened_moments_give_the_same_norm(draw, assert_close):
    from surestep.kernels.moments import coarsen, take_moments

    x = draw(2, 70, 3, 40) + draw(2, 70, 1, 1, scale=3)
    gamma, beta = draw(40), draw(40)
    tile_for_each_row = take_moments(x.view(140, 1, 3, 40)).view(2, 70, -1, 2)
    out = ops.group_norm(ops.FeatureMap(x, coarsen(tile_for_each_row)), gamma, beta, 4, 1e-5)
    assert_close(out, group_norm_in_float64(x, gamma, beta, 4))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_group_norm_keeps_the_variance_under_a_large_mean(backend, kernel_device, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    x = torch.randn(1, 40, 40, 16, generator=torch.Generator().manual_seed(0)).to(kernel_device) + 1000
    gamma, beta = x.new_ones(16), x.new_zeros(16)
    out = ops.group_norm(ops.FeatureMap(x), gamma, beta, 2, 1e-5)
    # fp32 itself resolves these inputs to 6e-5. Raw squares would be off by a tenth.
    assert distance(out, group_norm_in_float64(x, gamma, beta, 2)) < 2e-4


def test_flat_input_normalizes_to_beta(draw, assert_close):
    beta = draw(16)
    out = ops.group_norm(ops.FeatureMap(draw(1, 9, 9, 16, scale=0)), draw(16), beta, 2, 1e-5)
    assert_close(out, beta.double().expand(1, 9, 9, 16))


def test_finish_leaves_moments_for_the_next_norm(draw, assert_close, launches):
    x, residual, bias, gamma = draw(3, 9, 15, 72), draw(3, 9, 15, 72), draw(72), draw(72)
    scale = torch.tensor([0.5, 0.0, -2.0], device=x.device)
    expected = (x.double() + bias.double()) * scale.view(3, 1, 1, 1) + residual.double()
    image = ops.finish(x, bias, residual, scale)
    assert_close(image.values, expected)
    assert_close(ops.group_norm(image, gamma, bias, 4, 1e-5), group_norm_in_float64(expected, gamma, bias, 4))
    assert launches.count("moments") == 1


@pytest.mark.parametrize("channels", [10, 320, 1280])
@pytest.mark.parametrize("given", ["", "u", "bn", "ubn"])
def test_layer_norm_with_additions(channels, given, draw, assert_close, launches):
    x, gamma, beta = draw(2, 5, channels, mean=3), draw(channels), draw(channels)
    terms = {"u": draw(2, 5, channels), "b": draw(2, 1, channels), "n": draw(channels)}
    total, out = ops.layer_norm(
        x, gamma, beta, 1e-5, *(terms[key] if key in given else None for key in "ubn")
    )
    expected = x.double() + sum(terms[key].double() for key in given if key != "n")
    assert_close(out, F.layer_norm(expected, (channels,), gamma.double(), beta.double()))
    assert_close(total, expected + (terms["n"].double() if "n" in given else 0))
    assert launches == ["layer_norm"]


def test_mismatched_shapes_raise_before_any_launch(draw, launches):
    x, short = draw(2, 3, 3, 16), draw(8)
    with pytest.raises(ValueError, match=r"group_norm needs gamma and beta of shape \[16\], got \[8\]"):
        ops.group_norm(ops.FeatureMap(x), short, short, 2, 1e-5)
    with pytest.raises(ValueError, match=r"layer_norm needs gamma and beta of shape \[16\], got \[8\]"):
        ops.layer_norm(x, short, short, 1e-5)
    with pytest.raises(ValueError, match=r"residual of shape \[2, 3, 3, 16\], got \[1, 3, 3, 16\]"):
        ops.finish(x, None, x[:1])
    assert launches == []


@pytest.mark.parametrize("measured", [0, 1])
def test_small_images_use_the_moments_that_either_input_brings(measured, draw, assert_close, launches):
    x, (gamma, beta) = draw(2, 13, 11, 96, mean=20), draw(2, 96)
    parts = [ops.FeatureMap(part.contiguous()) for part in x.split(80, 3)]
    parts[measured] = parts[measured]._replace(moments=ops.take_moments(parts[measured].values))
    launches.clear()
    with small_images(True):
        out = ops.group_norm(parts[0], gamma, beta, 4, 1e-5, joined=parts[1])
    assert_close(out, group_norm_in_float64(x.double(), gamma, beta, 4))
    assert launches == ["moments", "merge_moments", "affine"]
