"""Stable Diffusion's trained VAEs, on matplotlib's photograph of Grace Hopper (U.S. Navy, public domain)."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image, ImageOps
from tf32 import Tf32Convolutions, allow_tf32

import surestep
from surestep.ops.backend import is_hopper
from surestep.utils.metrics import distance


def load(name, device):
    try:
        return diffusers.AutoencoderKL.from_pretrained(name).to(device)
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")


def photograph(side, device):
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        pixels = np.array(ImageOps.fit(image, (side, side)))
    return (torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1).contiguous().to(device)


def round_trip(vae, image):
    return vae(image.to(vae.dtype)).sample


@pytest.mark.parametrize("name", ["stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"])
def test_a_photograph_comes_back_as_from_diffusers(name, device):
    vae, image = load(name, device), photograph(64, device)
    reference = round_trip(vae, image)
    assert distance(reference, image) < 0.5  # At this size it is blurred, but no noise.
    assert distance(round_trip(surestep.accelerate(vae, strict=True), image), reference) < 1e-4
    assert (surestep.report(vae).fast_calls, surestep.report(vae).fallbacks) == (2, [])
    if device.type == "cuda":  # Many CPUs take a minute in half precision.
        ours = distance(round_trip(vae.bfloat16(), image), reference)
        assert ours <= 1.25 * distance(round_trip(surestep.restore(vae), image), reference)


def test_sdxls_vae_in_fp32_is_as_close_on_fp16_operands_as_diffusers_in_tf32(device, monkeypatch):
    """With weights that were cast from fp16, as its pipeline has them, TF32 rounds only the activations."""
    vae = load("stabilityai/sdxl-vae", device).half().float()
    latents = vae.encode(photograph(64, device)).latent_dist.mode()
    exact, inputs = vae.decode(latents).sample, allow_tf32(monkeypatch, device)
    with Tf32Convolutions():
        theirs = vae.decode(latents).sample
        ours = surestep.accelerate(vae, strict=True).decode(latents).sample
    assert distance(ours, exact) < 1.25 * distance(theirs, exact)
    assert bool(inputs) == (device.type == "cpu" or is_hopper(device))


def test_sdxls_vae_overflows_fp16_and_then_runs_fast_in_fp32(device):
    half = load("stabilityai/sdxl-vae", device).half()
    exact = copy.deepcopy(half).float()
    latents = exact.encode(photograph(64, device)).latent_dist.mode().half()
    peaks = []
    for block in exact.decoder.up_blocks.modules():
        block.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()))
    expected = exact.decode(latents.float()).sample
    assert max(peaks) > torch.finfo(torch.float16).max
    surestep.accelerate(half)
    with pytest.warns(UserWarning, match="Decoder runs in fp32"):
        outputs = [half.decode(latents).sample for _ in range(2)]
    assert all(output.dtype == torch.float16 and distance(output, expected) < 2e-3 for output in outputs)
    report = surestep.report(half)
    assert (report.fast_calls, report.plain_calls, report.blocks_fast) == (2, 0, report.blocks_total)
