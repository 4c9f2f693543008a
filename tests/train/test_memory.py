"""The expected peak against a count of the live tensors, at full size."""

import re

import diffusers
import pytest
import torch
from counted_training import ShapesOnly, build, count
from live_tensors import LiveTensors

from surestep.bench.catalogue import TRAINING
from surestep.errors import SurestepError
from surestep.recompute import host_memory
from surestep.train.capacity import Capacity
from surestep.train.config.flags import parse_flags
from surestep.train.config.reading import read_settings
from surestep.train.data.entries import Entry
from surestep.train.data.loading import Batch
from surestep.train.losses.discriminators import CLIP_BLOCKS
from surestep.train.losses.lpips import Lpips
from surestep.train.memory import MemoryModel
from surestep.train.ranks import Ranks
from surestep.train.summary import GIB, describe_memory, require_fit, require_ram
from surestep.train.trainer import Trainer


@pytest.fixture
def settings(project, monkeypatch):
    monkeypatch.setattr("surestep.train.losses.discriminators.CLIP_BLOCKS", CLIP_BLOCKS)
    words = "-b cogvideox.yaml --precision=bf16 --frames=49 --size=256"
    settings = read_settings(parse_flags(words.split()), print)
    settings.loss.perceptual_weight, settings.loss.disc_num_layers = 1, 3
    return settings


def on_meta(cls):
    with torch.device("meta"):
        return cls().eval()


@pytest.mark.parametrize(
    ("cls", "frames"), [(diffusers.AutoencoderKLCogVideoX, 49), (diffusers.AutoencoderKLWan, 17)]
)
def test_the_expected_peak_is_a_little_above_the_count(cls, frames, settings):
    vae = on_meta(cls).to_empty(device="cpu")
    expected = MemoryModel(vae, settings).peak(1, frames, 256)
    lpips, shapes_only = Lpips(None), ShapesOnly()
    with shapes_only:
        trainer = Trainer(vae, lpips, settings.loss, settings.trainer, Ranks(torch.device("cpu")), 1e-4, 0.9)
    with shapes_only, torch.enable_grad(), LiveTensors() as live:
        batch = Batch(torch.empty(1, 3, frames, 256, 256), [0])
        trainer.backward_vae(batch, 1.0, is_adversarial=True)
        trainer.backward_discriminators(batch, 1.0)
    # Beside the weights themselves there are Adam's two moments, and for the VAE an average.
    copies = ((vae, 4), (trainer.discriminators, 3), (trainer.lpips, 1))
    counted = live.peak + sum(times * w.nbytes for model, times in copies for w in model.parameters())
    assert counted < expected < 1.2 * counted and expected < 16 * GIB


def test_offloading_fits_a_gpu_of_the_expected_floor(settings):
    workload = TRAINING["train-49"]._replace(has_full_loss=False)
    settings.loss.perceptual_weight = settings.loss.disc_factor = 0
    vae = build(workload, layers_per_block=1)
    model = MemoryModel(vae, settings)
    vram = int(model.floor(1, 49, 256))
    peak, ram, _ = count(workload, vae, vram)
    assert 0.8 * vram < peak < vram < 0.7 * model.peak(1, 49, 256)
    # It follows from the expected peak, and so has the same error.
    assert 0 < model.offloaded(1, 49, 256, vram) - ram < 0.2 * model.peak(1, 49, 256)


def test_a_gpu_that_is_too_small_is_told_what_would_fit(settings, monkeypatch):
    vae = on_meta(diffusers.AutoencoderKLCogVideoX)

    def advice(free_vram, free_ram=64):
        monkeypatch.setattr(host_memory, "spare_ram", lambda: free_ram * GIB)
        said, model = [], MemoryModel(vae, settings)
        will_offload = describe_memory(
            vae, model, settings, [Entry("a.mp4", True)], free_vram * GIB, said.append
        )
        assert will_offload == (len(said) > 1)
        return "".join(said[1:])

    assert advice(22) == "" and "would not be enough" in advice(1)
    assert "will offload about" in advice(11) and "may not fit" not in advice(11)
    assert "may not fit" in advice(11, free_ram=2)
    settings.loader.batch_size = 2
    fewer, frames, side = map(
        int, re.search(r"batch_size (\d+), video_len (\d+), a size of (\d+)", advice(11)).groups()
    )
    assert fewer == 1 and frames % 8 == 1 and side % 8 == 0
    settings.train.video_len = frames
    assert "may not fit" not in advice(11)
    settings.train.video_len = frames + 8
    assert "may not fit" in advice(11)


def test_only_what_offloading_cannot_fit_is_refused(settings, monkeypatch):
    model, entries = MemoryModel(on_meta(diffusers.AutoencoderKLCogVideoX), settings), [Entry("a.mp4", True)]
    small = Capacity(4 * GIB, "4 GiB")
    require_fit(model, settings, entries, [], small._replace(can_offload=True))
    with pytest.raises(SurestepError, match="far more than 4 GiB"):
        require_fit(model, settings, entries, [], small)
    monkeypatch.setattr("surestep.train.summary.ram_capacity", lambda: Capacity(8 * GIB, "the RAM"))
    require_ram(model, settings, entries, 8 * GIB, processes=1)
    with pytest.raises(SurestepError, match=r"offloading batch_size 1 with .* far more than the RAM"):
        require_ram(model, settings, entries, 8 * GIB, processes=8)


def test_vram_is_planned_for_without_a_gpu_but_limits_no_cpu(quick):
    assert "will offload about" in quick("--vram=1MiB", "-t=no", "--size=64")
    output = quick("--vram=1MiB", "--max_steps=2")
    assert "--vram has no effect without a GPU" in output and "offload" not in output
