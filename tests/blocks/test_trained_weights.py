"""A whole sampling run on the trained weights of google/ddpm-cifar10-32."""

import copy

import diffusers
import pytest
from tiny_models import noise

import surestep
from surestep.bench.pipelines import CIFAR_MODEL
from surestep.utils.metrics import distance


def test_sampling_is_as_close_to_the_truth_as_eager(device):
    try:
        plain = diffusers.UNet2DModel.from_pretrained(CIFAR_MODEL).to(device)
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")
    scheduler = diffusers.DDIMScheduler.from_pretrained(CIFAR_MODEL)
    scheduler.set_timesteps(8)

    def sample(unet):
        images = noise(1, 3, 32, 32).to(device, unet.dtype)
        for timestep in scheduler.timesteps:
            images = scheduler.step(unet(images, timestep).sample, timestep, images).prev_sample
        return images

    reference = sample(copy.deepcopy(plain).double())
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    assert distance(sample(fast), reference) <= max(1.25 * distance(sample(plain), reference), 1e-5)
    report = surestep.report(fast)
    assert (report.fast_calls, report.blocks_fast) == (8, report.blocks_total)
