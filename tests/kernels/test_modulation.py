import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops import modulation
from surestep.utils.metrics import distance


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((1, 1, 1, 1, 4), (1, 1, 1)),
        ((2, 3, 11, 9, 6), (1, 1, 1)),  # cells that overhang the frame, and channels that no vector load fits
        ((2, 3, 4, 6, 136), (3, 2, 3)),  # more channels than a program has
        ((1, 2, 5, 7, 16), (2, 5, 7)),  # a cell for each pixel
        ((1, 2, 8, 8, 16), (2, 1, 1)),  # a cell for each frame
    ],
)
def test_forwards_and_backwards(shape, grid, backend, draw, assert_close, launches, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    monkeypatch.setattr(modulation, "UPCAST_AT_ONCE", 1)
    x, gradient = draw(*shape, scale=2), draw(*shape)
    gain, shift = draw(2, shape[0], *grid, shape[4]).float()
    slope, intercept = draw(2, shape[0], shape[4]).float()

    leaves = [tensor.double().requires_grad_() for tensor in (x, gain, shift)]
    with torch.enable_grad():
        gains, shifts = (F.interpolate(term.movedim(4, 1), shape[1:4]).movedim(1, 4) for term in leaves[1:])
        expected = F.silu(leaves[0] * gains + shifts)
        of_x, *of_terms = torch.autograd.grad(expected, leaves, gradient.double())

    assert_close(ops.modulate(x, gain, shift), expected)
    for found, wanted in zip(ops.modulation_gradients(x, gain, shift, gradient), of_terms, strict=True):
        assert found.shape == wanted.shape and distance(found, wanted) < 1e-5
    ops.unmodulate(x, gain, shift, gradient, slope, intercept)
    assert_close(gradient, of_x + x.double() * slope[:, None, None, None] + intercept[:, None, None, None])
    assert launches == ["modulate", "modulation_sums", "unmodulate"] * (backend == "triton")


def test_cells_that_do_not_tile_the_clip_are_refused(draw):
    gain = draw(1, 2, 2, 2, 8).float()
    with pytest.raises(ValueError, match=r"cells tile the clip of \[1, 2, 4, 5, 8\], got \[1, 2, 2, 2, 8\]"):
        ops.modulate(draw(1, 2, 4, 5, 8), gain, gain)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_moments_of_bands_give_the_whole_images_statistics(backend, draw, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    x, bias = draw(4, 21, 9, 24, mean=30) + draw(4, 21, 1, 1), draw(4, 24)
    moments = torch.cat([ops.take_moments(band) for band in x.split(8, 1)], 1)
    mean, variance = ops.group_statistics(moments, 24, 3, bias, frames=2)
    expected = torch.var_mean((x.double() + bias[:, None, None]).view(2, -1, 3, 8), (1, 3), correction=0)
    assert distance(variance, expected[0]) < 1e-5 and distance(mean, expected[1]) < 1e-6
