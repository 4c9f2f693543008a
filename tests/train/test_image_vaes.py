"""`--images`, and the VAEs of image models."""

import fnmatch
import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image
from tiny_runs import LOSS, final_state, runs
from tiny_vaes import build_vae
from tiny_videos import drifting

from surestep.train.weights import WEIGHTS_NAME

WORDS = (
    *("train-vae", "--size=16", "--max_steps=2", "--precision=32", "data.params.num_workers=0"),
    *(f"{LOSS}.{setting}" for setting in ("perceptual_weight=0", "disc_num_layers=1", "disc_start=0")),
)


@pytest.fixture
def train(project, command, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    for number in range(3):
        Image.fromarray(drifting(1, phase=number)[0]).save(f"片段/{number}.png")

    def train(*words):
        status, output, errors = command(*WORDS, *words)
        assert status == 0, errors
        return output

    return train


def changed_by_training(vae):
    after = type(vae).from_pretrained(runs()[-1] / "export").state_dict()
    return {name for name, weight in vae.state_dict().items() if not torch.equal(weight, after[name])}


@pytest.mark.parametrize("name", ["flux", "flux2", "qwen-image"])
def test_an_image_vae_trains_on_a_folders_images(name, train):
    vae = build_vae(name)
    if name == "flux2":  # The latents' statistics, which its pipeline reads.
        vae.bn.running_mean += 0.5
    vae.save_pretrained("vae")
    output = train("--images", "片段", "--model", "vae")
    assert "Videos: 0; images: 2" in output and "without a known image extension: 5" in output
    # One frame goes past Qwen-Image's convolutions over frames.
    assert changed_by_training(vae) == {name for name, _ in vae.named_parameters() if "time_conv" not in name}
    assert {name.split(".")[0] for name in final_state() if name.startswith("/disc")} == {
        "/discriminators/frames"
    }


def test_an_image_vae_takes_single_frames_of_videos_and_the_old_names_of_sds_weights(train):
    (vae := build_vae("sd")).save_pretrained("vae")
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    weights = {
        re.sub("|".join(old), lambda new: old[new[0]], name): one for name, one in vae.state_dict().items()
    }
    safetensors.torch.save_file(weights, Path("vae", WEIGHTS_NAME))
    output = train("--videos", "片段", "--model", "vae", "model.params.train_decoder_only=true")
    assert "one random frame" in output and "1 × 1 frames of 16×16" in output
    assert changed_by_training(vae) == {
        name for name in vae.state_dict() if name.startswith(("decoder", "post"))
    }


@pytest.mark.parametrize("prefix", ["", "vae/"])
def test_only_the_vae_is_downloaded_from_the_hub(prefix, train, assert_refused, monkeypatch):
    def download(repo, allow_patterns, local_files_only=False):
        if repo != "someone/model":
            raise OSError("404")
        for name in (str(path.relative_to("hub")) for path in Path("hub").rglob("*.*")):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path("hub", name), Path("cache", name))
        return "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for folder, variant in ((prefix, None), (prefix, "fp16"), ("unet", None)):
        build_vae("sd").save_pretrained(Path("hub", folder), variant=variant)
    if prefix:
        Path("hub/model_index.json").write_text("{}")
    words = ("--images", "片段", "--max_steps=0", "--limit_val_batches=0", "--resume")
    train(*words, "--model", "someone/model")
    assert list(Path("cache").rglob("*.safetensors")) == [Path("cache", prefix, WEIGHTS_NAME)]
    assert "Resuming at step 0" in train(*words, "--model", "someone/model")
    assert_refused(*WORDS, *words, "--model", "someone/other", saying="no model someone/other")


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"in_channels": 4}, "cannot reconstruct RGB"),
        ({"out_channels": 1}, "it returns 1 channels"),
        ({"up_block_types": ["AttnUpDecoderBlock2D"] * 4}, "AttnUpDecoderBlock2D"),
    ],
)
def test_another_kind_of_autoencoder_kl_is_refused(change, saying, train, assert_refused):
    build_vae("sd", **change).save_pretrained("vae")
    assert_refused(*WORDS, "--images", "片段", "--model", "vae", saying=saying)


def test_a_number_as_text_in_the_models_config_is_named(train, assert_refused):
    (vae := build_vae("sd")).save_pretrained("vae")
    Path("vae/config.json").write_text(
        json.dumps(json.loads(vae.to_json_string()) | {"latent_channels": "4"})
    )
    assert_refused(*WORDS, "--images", "片段", "--model", "vae", saying="latent_channels in config.json")
