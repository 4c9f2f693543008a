import math

import pytest
import torch
from tiny_models import noise

from surestep.utils.metrics import psnr, ssim


def test_psnr_takes_the_range_from_minus_one_to_one_as_its_peak():
    real = noise(1, 3, 2, 8, 8).tanh()
    assert psnr(real, real + 0.02).item() == pytest.approx(40, abs=1e-3)
    assert psnr(real, real).isfinite()


def test_ssim_is_its_formula_where_one_window_covers_the_image():
    real = noise(2, 1, 11, 11).tanh()
    fake = 0.6 * real + 0.2 * noise(2, 1, 11, 11, seed=1).tanh() + 0.1
    taps = torch.tensor([math.exp(-(offset**2) / 4.5) for offset in range(-5, 6)])
    window = torch.outer(taps, taps).flatten()
    for found, *pair in zip(ssim(real, fake), real, fake, strict=True):
        pixels = (torch.stack(pair).flatten(1) + 1) / 2
        (a, b), spread = pixels @ window / window.sum(), torch.cov(pixels, correction=0, aweights=window)
        brightness = (2 * a * b + 1e-4) / (a**2 + b**2 + 1e-4)
        structure = (2 * spread[0, 1] + 9e-4) / (spread.trace() + 9e-4)
        assert found.item() == pytest.approx(float(brightness * structure), 1e-5)
        assert found < 0.95
