"""Inputs for any VAE, and comparisons with ComfyUI's own results."""

import torch
from seeding import noise

import surestep
from surestep.utils.metrics import distance

ROUNDING = 1e-4


def latents(vae, batch=1, frames=2, height=2, width=3):
    return noise(batch, vae.latent_channels, *[frames] * (vae.latent_dim == 3), height, width)


def images(count=1, height=32, width=64):
    return noise(count, height, width, 3).sigmoid()


def seeded_call(vae, method, *args, **kwargs):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return getattr(vae, method)(*args, **kwargs)


def assert_agree(fast, core, method, *args, within=ROUNDING, **kwargs):
    """Returns ComfyUI's result."""
    expected, result = (seeded_call(vae, method, *args, **kwargs) for vae in (core, fast))
    assert (result.shape, result.dtype, result.device) == (expected.shape, expected.dtype, expected.device)
    assert distance(result, expected) < within
    return expected


def runner_of(fast):
    return fast.surestep._runner


def assert_ran_fast(fast):
    """Returns the reasons that surestep gives for anything unusual."""
    text, report = fast.surestep.report(), surestep.report(runner_of(fast).model)
    assert "ran through surestep" in text and "own code" not in text, text
    assert report.fast_calls > 0 and (report.plain_calls, report.blocks_fast) == (0, report.blocks_total), (
        text
    )
    return {reason for *_, reason in report.fallbacks}
