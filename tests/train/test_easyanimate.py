"""Against EasyAnimate's own classes and configs. Set `EASYANIMATE_PATH` to a checkout, and install einops."""

import importlib
import os
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from seeding import noise, seeded
from tiny_omnigen import NARROW, RECORDED, fingerprint
from tiny_runs import LOSS, runs

from surestep.recompute import layer
from surestep.recompute.families import family_of
from surestep.recompute.omnigen_model import AutoencoderKLOmnigen
from surestep.train.capacity import capacity_of
from surestep.train.config.flags import parse_flags
from surestep.train.config.reading import read_settings
from surestep.train.weights import WEIGHTS_NAME, build_vae
from surestep.utils.metrics import distance

pytestmark = pytest.mark.skipif("EASYANIMATE_PATH" not in os.environ, reason="EASYANIMATE_PATH is not set")
ROOT = Path(os.environ.get("EASYANIMATE_PATH", "")).absolute()
SHIPPED = ["mag", "mag_v2", "slice", "slice_decoder_only", "slice_t_downsample_8"]
CACHED = {"cache_mag_vae": True, "mini_batch_encoder": 4, "mini_batch_decoder": 1}


@pytest.fixture
def easyanimate(monkeypatch):
    """Imports one of its modules, without Lightning or the diffusion models."""
    pytest.importorskip("einops")
    monkeypatch.syspath_prepend(ROOT)
    lightning, models = types.ModuleType("pytorch_lightning"), types.ModuleType("easyanimate.models")
    lightning.LightningModule, models.__path__ = torch.nn.Module, [str(ROOT / "easyanimate/models")]
    for module in (lightning, models):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return lambda name: importlib.import_module(f"easyanimate.{name}")


def config_of(name):
    return ROOT / f"easyanimate/vae/configs/autoencoder/autoencoder_kl_32x32x4_{name}.yaml"


def overrides(changes):
    return [f"model.params.{key}={value}" for key, value in changes.items()]


def build_real(easyanimate, name, changes):
    params = OmegaConf.to_container(OmegaConf.load(config_of(name)).model.params)
    cls = easyanimate("vae.ldm.models.omnigen_casual3dcnn").AutoencoderKLMagvit_fromOmnigen
    return cls(**params | {"ckpt_path": None, "lossconfig": None} | changes)


def read_config(name, changes):
    return read_settings(parse_flags(["-b", str(config_of(name)), *overrides(changes)]), print)


def build_ours(name, changes, weights):
    return build_vae(read_config(name, changes).model, weights, {}, capacity_of(torch.device("cpu"), False))


def outputs_and_gradients(vae, encode, decode, frames):
    x = noise(2, 3, frames, 16, 24).double().requires_grad_()
    vae.zero_grad()
    moments = encode(x)
    video = decode(moments.chunk(2, 1)[0])
    assert video.shape == x.shape
    sum((output * noise(*output.shape)).sum() for output in (moments, video)).backward()
    named = {name: weight.grad.flatten() for name, weight in vae.named_parameters() if weight.requires_grad}
    return moments.detach(), video.detach(), x.grad, torch.cat([named[name] for name in sorted(named)])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in SHIPPED),
        ("mag_v2", CACHED),
        ("mag_v2", {"mid_block_use_attention": False}),
        ("mag", {"mid_block_attention_type": "spatial", "mid_block_num_attention_heads": 2}),
        ("mag", {"spatial_group_norm": True, "layers_per_block": 3}),
        ("slice", {"spatial_group_norm": True, "mini_batch_encoder": 16, "mini_batch_decoder": 4}),
    ],
)
def test_outputs_and_gradients_are_easyanimates(name, changes, easyanimate, monkeypatch):
    real = seeded(build_real, easyanimate, name, NARROW | changes)
    ours = build_ours(name, NARROW | changes, real.state_dict())
    real, ours, family = real.double(), torch.nn.Module.double(ours), family_of(type(ours))
    for frames in (1, read_config(name, {}).train.video_len):
        assert (frames - 1) % family.frame_step(ours) == 0
        with torch.enable_grad():
            expected = outputs_and_gradients(
                real, lambda x: real.quant_conv(real.encoder(x)), real.decode, frames
            )
            for elements in (1, 2**26):
                monkeypatch.setattr(layer, "SLICE_ELEMENTS", elements)
                found = outputs_and_gradients(
                    ours, lambda x: family.encode(ours, x), lambda z: family.decode(ours, z), frames
                )

                assert all(distance(*pair) < 1e-13 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", RECORDED)
def test_the_recorded_figures_are_easyanimates(name, easyanimate):
    real = build_real(easyanimate, name, NARROW).double()
    found = fingerprint(real, lambda x: real.quant_conv(real.encoder(x)), real.decode)
    assert found == pytest.approx(RECORDED[name], rel=1e-7)


@pytest.mark.parametrize("name", SHIPPED)
def test_the_weights_are_easyanimates_at_full_size(name, easyanimate):
    with torch.device("meta"):
        real = build_real(easyanimate, name, {})
        ours = AutoencoderKLOmnigen.from_config(read_config(name, {}).model.architecture)
    found, expected = ({key: value.shape for key, value in one.state_dict().items()} for one in (ours, real))
    assert found == expected and len(found) == 248


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_trains_and_its_export_loads_in_easyanimate(name, easyanimate, train):
    real = seeded(build_real, easyanimate, name, NARROW)
    torch.save({"state_dict": real.state_dict()}, "start.ckpt")
    data = [
        f"data.params.{part}.params.{setting}"
        for part in ("train", "validation")
        for setting in ("data_json_path=train.json", "data_root=null")
    ]
    words = (*overrides(NARROW | {"ckpt_path": "start.ckpt"}), *data, "data.params.num_workers=0")
    output = train("-b", config_of(name), "--size=24", "--max_steps=2", f"{LOSS}.perceptual_weight=0", *words)
    assert "becomes" not in output
    export = runs()[0] / "export"
    loaded = easyanimate("models.autoencoder_magvit").AutoencoderKLMagvit.from_pretrained(str(export))
    weights = safetensors.torch.load_file(export / WEIGHTS_NAME)
    assert weights.keys() == loaded.state_dict().keys()
    ours = build_ours(name, NARROW, weights)
    x, family = noise(1, 3, 17, 16, 16), family_of(type(ours))
    video = loaded.decode(loaded.encode(x).latent_dist.mode()).sample
    assert distance(video, family.decode(ours, family.encode(ours, x).chunk(2, 1)[0])) < 1e-4
    assert distance(video, real(x, sample_posterior=False)[0]) > 1e-3
