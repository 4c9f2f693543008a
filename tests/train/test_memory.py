"""The expected peak against a count of the live tensors, at full size."""

import re

import diffusers
import pytest
import torch
from live_tensors import LiveTensors
from torch._subclasses.fake_tensor import FakeTensorMode

from surestep.train.briefing import GIB, describe_memory
from surestep.train.config.flags import parse_flags
from surestep.train.config.reading import read_settings
from surestep.train.data.entries import Entry
from surestep.train.data.loading import Batch
from surestep.train.learner import Learner
from surestep.train.losses.lpips import Lpips
from surestep.train.memory import MemoryModel
from surestep.train.ranks import Ranks


@pytest.fixture
def settings(project):
    words = "-b cogvideox.yaml --precision=bf16 --frames=49 --size=256"
    settings = read_settings(parse_flags(words.split()), print)
    settings.loss.perceptual_weight, settings.loss.disc_num_layers = 1, 3
    return settings


def hollow(kind):
    with torch.device("meta"):
        return kind().eval()


@pytest.mark.parametrize(
    ("kind", "frames"), [(diffusers.AutoencoderKLCogVideoX, 49), (diffusers.AutoencoderKLWan, 17)]
)
def test_the_expected_peak_is_a_little_above_the_count(kind, frames, settings):
    vae = hollow(kind).to_empty(device="cpu")
    expected = MemoryModel(vae, settings).peak(1, frames, 256)
    learner = Learner(
        vae, Lpips(None), settings.loss, settings.trainer, Ranks(torch.device("cpu")), 1e-4, 0.9
    )
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad(), LiveTensors() as live:
        batch = Batch(torch.empty(1, 3, frames, 256, 256), [0])
        learner.backward_vae(batch, 1.0, is_adversarial=True)
        learner.backward_judges(batch, 1.0)
    # Beside the weights themselves there are Adam's two moments, and for the VAE an average.
    copies = ((vae, 4), (learner.judges, 3), (learner.lpips, 1))
    counted = live.peak + sum(times * w.nbytes for model, times in copies for w in model.parameters())
    assert counted < expected < 1.2 * counted and expected < 16 * GIB


def test_a_gpu_that_is_too_small_is_told_what_would_fit(settings):
    vae = hollow(diffusers.AutoencoderKLCogVideoX)

    def advice(room):
        said = []
        describe_memory(vae, settings, [Entry("a.mp4", True)], room * GIB, said.append)
        return "".join(said[1:])

    assert advice(22) == "" and "Nothing would" in advice(3)
    settings.loader.batch_size = 2
    fewer, frames, side = map(
        int, re.search(r"batch_size (\d+), video_len (\d+), a size of (\d+)", advice(22)).groups()
    )
    assert fewer == 1 and frames % 8 == 1 and side % 8 == 0
    settings.train.video_len = frames
    assert advice(22) == ""
    settings.train.video_len = frames + 8
    assert "may not fit" in advice(22)
