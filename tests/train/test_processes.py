"""Two processes, over gloo, against one."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from tiny_runs import LOSS, WORDS, final_state, runs

from surestep.utils.metrics import distance

# The second process is handed NaN in its second batch.
LAUNCHED = """
import os
from surestep.cli.app import app
from surestep.train.learner import Learner

def poisoned(learner, batches, step, update=Learner.update):
    if step == 2 and os.environ["RANK"] == "1":
        batches[0].clips.fill_(float("nan"))
    return update(learner, batches, step)

Learner.update = poisoned
app()
"""


def launch_two(*program):
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", *program]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(line, capture_output=True, text=True, timeout=240, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def moments(state, owner):
    return torch.cat(
        [value.flatten() for name, value in state.items() if owner in name and name.endswith("exp_avg")]
    )


def test_two_processes_equal_one_with_the_doubled_batch(train):
    output = launch_two("-m", "surestep", *WORDS, "--max_steps=6", "--resume=True")
    alone = train("--max_steps=6", "data.params.batch_size=2", "-l", "alone")
    assert output.count("Expected peak memory") == 1 and len(runs()) == 1
    assert distance(moments(final_state(), "/vae/"), moments(final_state("alone"), "/vae/")) < 1e-3
    figures = [text.rpartition("PSNR")[2].split()[0] for text in (output, alone)]
    assert figures[0] == figures[1]


def test_one_bad_process_makes_both_skip_and_the_gan_phase_equals_accumulating(train, monkeypatch):
    from surestep.train.learner import Learner

    def poisoned(learner, batches, step, update=Learner.update):
        if step == 2:
            batches[1].clips.fill_(torch.nan)
        return update(learner, batches, step)

    words = ("--max_steps=6", f"{LOSS}.disc_start=0")
    Path("launched.py").write_text(LAUNCHED)
    assert "2 skipped" in launch_two("launched.py", *WORDS, *words)
    monkeypatch.setattr(Learner, "update", poisoned)
    train(*words, "--accumulate_grad_batches=2", "-l", "alone")
    for owner in ("/vae/", "/discriminators/"):
        assert distance(moments(final_state(), owner), moments(final_state("alone"), owner)) < 1e-3
