"""The forms of EasyAnimate's `AutoencoderKLMagvit_fromOmnigen`."""

import json
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from seeding import seeded
from tiny_omnigen import FORMS, NARROW, RECORDED, TARGET, fingerprint
from tiny_runs import LOSS, WORDS, runs
from tiny_vaes import GROUPED, build_vae

from surestep.recompute import layer
from surestep.recompute.omnigen import FAMILY
from surestep.recompute.omnigen_model import AutoencoderKLOmnigen
from surestep.train.weights import WEIGHTS_NAME

TWO_LEVELS = {
    "block_out_channels": [4, 4],
    "norm_num_groups": 2,
    **{f"{way.lower()}_block_types": [f"SpatialTemporal{way}Block3D"] * 2 for way in ("Down", "Up")},
}


def write_config(vae, **params):
    """In place of the project's own."""
    Path("start").mkdir()
    safetensors.torch.save_file(vae.state_dict(), "start/vae.safetensors")
    config = OmegaConf.load("cogvideox.yaml")
    config.model.target = TARGET
    config.model.params = params | {
        "ckpt_path": "start/vae.safetensors",
        "lossconfig": config.model.params.lossconfig,
    }
    OmegaConf.save(config, "cogvideox.yaml")


@pytest.mark.parametrize("name", FORMS)
def test_outputs_and_gradients_are_those_recorded_from_easyanimate(name, monkeypatch):
    monkeypatch.setattr(layer, "SLICE_ELEMENTS", 3000)  # Several slices at full resolution, and one below.
    vae = torch.nn.Module.double(AutoencoderKLOmnigen(**NARROW | FORMS[name]))
    found = fingerprint(vae, lambda x: FAMILY.encode(vae, x), lambda z: FAMILY.decode(vae, z))
    assert found == pytest.approx(RECORDED[name], rel=1e-7)


def test_the_sliced_form_trains_and_exports_a_config_that_says_what_was_trained(
    train, command, assert_refused
):
    params = TWO_LEVELS | FORMS["slice"]
    write_config(vae := seeded(AutoencoderKLOmnigen, **params), **params)
    source = TWO_LEVELS | {"_class_name": "AutoencoderKL", "scaling_factor": 0.3, "slice_mag_vae": True}
    Path("start/config.json").write_text(json.dumps(source))
    output = train("--max_steps=2", "--frames=7", "--precision=bf16", "--size=8", f"{LOSS}.disc_start=0")
    assert "video_len 7 of train.json becomes 9" in output
    export = runs()[0] / "export"
    config, after = (
        json.loads((export / "config.json").read_text()),
        safetensors.torch.load_file(export / WEIGHTS_NAME),
    )
    assert config["scaling_factor"] == 0.3 and config["slice_compression_vae"] and not config["slice_mag_vae"]
    assert not any(torch.equal(after[name], weight) for name, weight in vae.state_dict().items())
    assert "AutoencoderKLOmnigen" in train("-t=no", "--model", export)
    assert_refused(*WORDS, "--model", "start", saying="pass EasyAnimate's YAML with -b")


@pytest.mark.parametrize("is_cached", [False, True])
def test_mag_v2_without_attention_is_diffusers_class(is_cached, train):
    params = {"spatial_group_norm": True, "mid_block_use_attention": False, "cache_mag_vae": is_cached}
    write_config(build_vae("magvit"), **GROUPED, **params)
    assert "the default scaling_factor" in train(f"--max_steps={2 * is_cached}", "--limit_val_batches=0")
    assert diffusers.AutoencoderKLMagvit.from_pretrained(runs()[0] / "export").config.latent_channels == 4


@pytest.mark.parametrize(
    "change",
    [
        {"cache_compression_vae": True},
        {"slice_mag_vae": True},
        {"cache_mag_vae": True, "mini_batch_encoder": 4},
        {"use_gc_blocks": [True, False]},
        {"mid_block_attention_type": "temporal"},
        {"mid_block_num_attention_heads": 3},
        {"mini_batch_encoder": 9, "slice_compression_vae": True},
        {"mini_batch_decoder": 0},
        {"up_block_types": ["SpatialUpBlock3D"] * 2},
        {"down_block_types": ["DownBlock3D"] * 2},
        {"ch": "4", "block_out_channels": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_forms_are_refused_by_name(change, project, assert_refused):
    write_config(torch.nn.Linear(1, 1), **TWO_LEVELS | change)
    assert_refused(*WORDS, saying=next(iter(change)))
