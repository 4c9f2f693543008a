"""A folder laid out for training, and ways to read what a run left in it."""

import gc
import json
import multiprocessing
import os
import runpy
import shutil
import sys
from pathlib import Path

import torch
from tiny_vaes import build_vae
from tiny_videos import drifting, write_video

from surestep.train.checkpoints import list_checkpoints, read_checkpoint
from surestep.train.losses import discriminators

CONFIG = Path(__file__).parent / "train" / "cogvideox.yaml"
START = Path("模型/My VAE")
LOSS = "model.params.lossconfig.params"
TRAIN = "data.params.train.params"
WORDS = ("train-vae", "-t", "-b", "cogvideox.yaml", "--scale_lr=False")
# The clip discriminator's. With all three, it takes longer to train and save than the rest of a tiny run.
CLIP_BLOCKS = 1
_ONE_LEVEL = {
    "ckpt_path": "null",
    "block_out_channels": [4],
    "down_block_types": ["CogVideoXDownBlock3D"],
    "up_block_types": ["CogVideoXUpBlock3D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "temporal_compression_ratio": 1,
}
# For tests of the loop, to which the architecture makes no difference.
SMALL = (
    *(f"model.params.{key}={value}" for key, value in _ONE_LEVEL.items()),
    *("--frames=3", "--size=8"),
)
EVERY_UPDATE = "lightning.modelcheckpoint.params.every_n_train_steps=2"
QUICK = (*SMALL, f"{LOSS}.disc_factor=0", EVERY_UPDATE, "--limit_val_batches=0")


def lay_out(folder):
    shutil.copy(CONFIG, folder)
    build_vae("cogvideox", scaling_factor=0.7).save_pretrained(folder / START)
    names = [f"片段/clip {number}.mp4" for number in range(5)]
    for number, name in enumerate(names):
        write_video(folder / name, drifting(phase=number))
    write_list(folder / "train.json", names[:4])
    write_list(folder / "val.json", names[4:])


def write_list(path, names):
    records = [{"file_path": name, "text": ""} for name in names]
    Path(path).write_text(json.dumps(records, ensure_ascii=False), encoding="utf-8")


def run_as_job(argv, log, threads):
    """A child process's main function: run a script on the CPU in a process group of its own."""
    os.setsid()
    gc.freeze()  # Or every full collection copies all that the imports made.
    multiprocessing.set_start_method(None, force=True)  # The data loader's workers start as a user's do.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(threads)
    discriminators.CLIP_BLOCKS = CLIP_BLOCKS
    with log.open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    sys.argv = list(map(str, argv))
    runpy.run_path(sys.argv[0], run_name="__main__")


def runs(logdir="logs"):
    return sorted(
        Path(logdir).iterdir(), key=lambda run: json.loads((run / "run.json").read_text())["started"]
    )


def steps_saved(run):
    return [int(path.stem.removeprefix("step=")) for path in list_checkpoints(run)]


def final_state(logdir="logs"):
    """Every weight, average and moment of the newest run's last checkpoint, by name."""
    saved = read_checkpoint(list_checkpoints(runs(logdir)[-1])[-1])
    return dict(_tensors(saved, ""))


def _tensors(value, name):
    if isinstance(value, torch.Tensor):
        yield name, value.clone()
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _tensors(inner, f"{name}/{key}")


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []
