"""Two processes, over gloo, against one."""

from pathlib import Path

import torch
from child_processes import torchrun
from tiny_runs import CLIP_BLOCKS, LOSS, SMALL, WORDS, final_state, runs

from surestep.utils.metrics import distance

PREAMBLE = f"""
import sys
from surestep.train.losses import discriminators
sys.stdout, discriminators.CLIP_BLOCKS = sys.stderr, {CLIP_BLOCKS}
"""
AS_MODULE = """
import runpy
runpy.run_module("surestep", run_name="__main__")
"""
# Rank 1 is handed NaN in its second batch.
WITH_NAN = """
import os
from surestep.cli.app import app
from surestep.train.trainer import Trainer

def poisoned(trainer, batches, step, update=Trainer.update):
    if step == 2 and os.environ["RANK"] == "1":
        batches[0].clips.fill_(float("nan"))
    return update(trainer, batches, step)

Trainer.update = poisoned
app()
"""


def launch_two(source, *words):
    """Returns all that the ranks printed."""
    Path("launched.py").write_text(PREAMBLE + source)
    status, output = torchrun("--standalone", "--nproc_per_node=2", "launched.py", *words)
    assert status == 0, output
    return output


def moments(state, owner):
    return torch.cat(
        [value.flatten() for name, value in state.items() if owner in name and name.endswith("exp_avg")]
    )


def test_two_processes_equal_one_with_the_doubled_batch(train):
    output = launch_two(AS_MODULE, *WORDS, *SMALL, "--max_steps=6", "--resume=True")
    alone = train(*SMALL, "--max_steps=6", "data.params.batch_size=2", "-l", "alone")
    assert output.count("Expected peak memory") == 1 and len(runs()) == 1
    assert distance(moments(final_state(), "/vae/"), moments(final_state("alone"), "/vae/")) < 1e-3
    metrics = [text.rpartition("PSNR")[2].split()[0] for text in (output, alone)]
    assert metrics[0] == metrics[1]


def test_one_bad_rank_makes_both_skip_and_the_gan_phase_equals_accumulating(train, monkeypatch):
    from surestep.train.trainer import Trainer

    def poisoned(trainer, batches, step, update=Trainer.update):
        if step == 2:
            batches[1].clips.fill_(torch.nan)
        return update(trainer, batches, step)

    words = (*SMALL, "--max_steps=6", f"{LOSS}.disc_start=0")
    assert "2 skipped" in launch_two(WITH_NAN, *WORDS, *words)
    monkeypatch.setattr(Trainer, "update", poisoned)
    train(*words, "--accumulate_grad_batches=2", "-l", "alone")
    for owner in ("/vae/", "/discriminators/"):
        assert distance(moments(final_state(), owner), moments(final_state("alone"), owner)) < 1e-3
