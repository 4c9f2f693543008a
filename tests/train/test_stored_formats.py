"""Runs stored by earlier releases still resume. `format-1/` is such a run: never write it again."""

import shutil
from pathlib import Path

import torch
from tiny_runs import LOSS, SMALL, assert_same_state, final_state, runs, steps_saved

from surestep.train.losses.discriminators import build_discriminators

STORED = Path(__file__).parent / "format-1"
TINIEST = {
    "ckpt_path": "null",
    "block_out_channels": [2],
    "down_block_types": ["CogVideoXDownBlock3D"],
    "up_block_types": ["CogVideoXUpBlock3D"],
    "layers_per_block": 1,
    "norm_num_groups": 1,
    "temporal_compression_ratio": 1,
}
WORDS = (*(f"model.params.{key}={value}" for key, value in TINIEST.items()), f"{LOSS}.disc_factor=0")


def test_a_run_of_format_1_resumes_whole(train):
    shutil.copytree(STORED, "logs/stored")
    before = final_state()
    assert "Resuming at step 2" in train(*WORDS, "--resume", "--max_steps=4", "model.base_learning_rate=0")
    after = final_state()
    assert steps_saved(*runs()) == [2, 4] and after.keys() == before.keys()
    for name, tensor in before.items():
        if name.endswith("/step"):
            assert after[name] == tensor + 1
        elif name.endswith("/exp_avg_sq"):
            assert (after[name] >= 0.998 * tensor).all()
        elif name.startswith("/ema"):
            torch.testing.assert_close(after[name], tensor, rtol=0, atol=1e-6)
        elif name.startswith("/state_dict"):
            assert torch.equal(after[name], tensor)


def test_the_discriminators_weights_keep_their_names_in_format_1():
    layers = {name.rpartition(".")[0] for name in build_discriminators(1).state_dict()}
    parts = ("norm1", "conv1", "norm2", "conv2", "shortcut")
    blocks = {f"clips.{block}.{name}" for block in (1, 2, 3) for name in parts}
    assert layers == {"frames.0", "frames.2", "frames.3", "frames.5", "clips.0", "clips.4"} | blocks


def test_a_clip_discriminator_that_disc_num_layers_sized_still_resumes(train, monkeypatch):
    words = (*SMALL, f"{LOSS}.disc_start=0", "--limit_val_batches=0")
    train(*words, "--max_steps=4", "-l", "unbroken")
    train(*words, "--max_steps=2")
    monkeypatch.setattr("surestep.train.losses.discriminators.CLIP_BLOCKS", 3)
    train(*words, "--max_steps=4", "--resume")
    assert_same_state(final_state(), final_state("unbroken"))
