"""The expected peak against a count of the live tensors, at full size."""

import mmap
import re

import diffusers
import pytest
import torch
from live_tensors import LiveTensors
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from surestep.train.config.flags import parse_flags
from surestep.train.config.reading import read_settings
from surestep.train.data.entries import Entry
from surestep.train.data.loading import Batch
from surestep.train.losses.discriminators import CLIP_BLOCKS
from surestep.train.losses.lpips import Lpips
from surestep.train.memory import MemoryModel
from surestep.train.ranks import Ranks
from surestep.train.summary import GIB, describe_memory
from surestep.train.trainer import Trainer


class ShapesOnly(TorchDispatchMode):
    """Computes nothing, like FakeTensorMode, but asks that slow mode only once for each signature.

    Every result has a storage of its true size, and all storages lie over the same untouched pages.
    """

    def __init__(self):
        super().__init__()
        self._fake_mode, self._results, self._pages = FakeTensorMode(), {}, mmap.mmap(-1, 4 * GIB)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        key = op, signature_of(args), signature_of(list(kwargs.items()))
        if key not in self._results:
            with self._fake_mode:
                args, kwargs = tree_map_only(torch.Tensor, empty_like, (args, kwargs))
                self._results[key] = op(*args, **kwargs)
        if isinstance(result := self._results[key], torch.Tensor):
            return self._allocate(result)
        return tree_map_only(torch.Tensor, self._allocate, result)

    def _allocate(self, fake):
        if not (size := fake.untyped_storage().nbytes()):
            return empty_like(fake)
        flat = torch.frombuffer(self._pages, dtype=fake.dtype, count=size // fake.itemsize)
        return flat.as_strided_(fake.shape, fake.stride())


def signature_of(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(signature_of, value)) if isinstance(value, list | tuple) else (type(value), value)


def empty_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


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


def test_a_gpu_that_is_too_small_is_told_what_would_fit(settings):
    vae = on_meta(diffusers.AutoencoderKLCogVideoX)

    def advice(free_vram):
        said = []
        describe_memory(
            vae, MemoryModel(vae, settings), settings, [Entry("a.mp4", True)], free_vram * GIB, said.append
        )
        return "".join(said[1:])

    assert advice(22) == "" and "would not be enough" in advice(3)
    settings.loader.batch_size = 2
    fewer, frames, side = map(
        int, re.search(r"batch_size (\d+), video_len (\d+), a size of (\d+)", advice(22)).groups()
    )
    assert fewer == 1 and frames % 8 == 1 and side % 8 == 0
    settings.train.video_len = frames
    assert advice(22) == ""
    settings.train.video_len = frames + 8
    assert "may not fit" in advice(22)
