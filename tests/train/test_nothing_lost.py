"""Whatever goes wrong around a run, its work is kept and the user is told."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter
from tiny_runs import (
    EVERY_UPDATE,
    LOSS,
    QUICK,
    SMALL,
    WORDS,
    assert_same_state,
    final_state,
    runs,
    steps_saved,
    write_list,
)

from surestep.train.checkpoints import list_checkpoints
from surestep.train.losses import terms
from surestep.train.trainer import Trainer

RARELY = f"{EVERY_UPDATE}000"


def on_call(monkeypatch, owner, name, number, action):
    own, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return own(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)


def fail():
    raise RuntimeError("a surprise")


def test_a_newer_run_without_a_checkpoint_does_not_hide_an_older_one(quick):
    quick("--max_steps=2")
    quick("--fast_dev_run=1")
    output = quick("--max_steps=4", "-r", "true")
    assert "Resuming at step 2" in output and f"{runs()[1]} has no checkpoint" in output
    assert "starts from step 0" in quick("--max_steps=0", "-r", runs()[1])


def test_zeros_inside_a_checkpoint_are_found(quick, assert_refused):
    quick("--max_steps=4")
    expected, newer = final_state(), list_checkpoints(runs()[0])[-1]
    with zipfile.ZipFile(newer) as archive:
        tensor = archive.read(
            max((m for m in archive.infolist() if "/data/" in m.filename), key=lambda m: m.file_size)
        )
    newer.write_bytes(newer.read_bytes().replace(tensor, bytes(len(tensor))))
    torch.load(newer)  # It notices nothing.
    for use in ("--resume", "model.params.ckpt_path"):
        assert_refused(*WORDS, *QUICK, f"{use}={newer}", saying="fails its CRC check")
    output = quick("--max_steps=4", "--resume")
    assert f"{newer} is damaged" in output and "Resuming at step 2" in output
    assert_same_state(final_state(), expected)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_sigusr1_saves_and_the_run_goes_on(quick, monkeypatch):
    def signal_all():
        for process in (psutil.Process(), *set(psutil.Process().children()) - others):
            process.send_signal(signal.SIGUSR1)

    others = set(psutil.Process().children())
    on_call(monkeypatch, Trainer, "update", 2, signal_all)
    quick("--max_steps=10", RARELY, "data.params.num_workers=1")
    assert steps_saved(runs()[0]) == [4, 10]


def test_an_unexpected_error_saves_the_last_whole_update(quick, monkeypatch):
    quick("--max_steps=6", "-l", "unbroken")
    on_call(monkeypatch, Trainer, "backward_vae", 3, fail)
    with pytest.raises(RuntimeError, match="a surprise"):
        quick("--max_steps=6", RARELY)
    assert "Resuming at step 4" in quick("--max_steps=6", "--resume")
    assert_same_state(final_state(), final_state("unbroken"))


@pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])
def test_an_error_saves_the_state_that_was_offloaded(quick, offloading_gpu, monkeypatch):
    quick("--max_steps=4", "-l", "unbroken")
    offloading_gpu.pressure = 1
    on_call(monkeypatch, terms, "reconstruction_error", 3, fail)
    with pytest.raises(RuntimeError, match="a surprise"):
        quick("--max_steps=6", RARELY)
    assert offloading_gpu.downloads > 0
    assert_same_state(final_state(), final_state("unbroken"))


@pytest.mark.parametrize(
    ("owner", "name", "number", "steps", "saying"),
    [
        (Trainer, "backward_discriminators", 2, [4], "may lack the discriminators'"),
        (torch.optim.AdamW, "step", 3, [], "half updated"),
    ],
)
def test_an_error_within_an_update_says_what_was_saved(
    owner, name, number, steps, saying, train, monkeypatch, capsys
):
    on_call(monkeypatch, owner, name, number, fail)
    with pytest.raises(RuntimeError, match="a surprise"):
        train(*SMALL, "--max_steps=6", f"{LOSS}.disc_start=0", "--limit_val_batches=0")
    assert steps_saved(runs()[0]) == steps and saying in capsys.readouterr().out


STUCK = """
import signal, time
from surestep.train.signals import Signals

with Signals().deferred():
    for echo in range(2):
        signal.raise_signal(signal.SIGINT)
    print("still here", flush=True)
    time.sleep(0.3)
    signal.raise_signal(signal.SIGINT)
    print("too late")
"""


def test_a_second_ctrl_c_ends_the_process():
    ended = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (130, "still here\n") and "Ctrl-C again" in ended.stderr


def test_logs_that_cannot_be_opened_do_not_end_the_run(quick):
    quick("--max_steps=2")
    for name in ("tensorboard", "images"):
        shutil.rmtree(runs()[0] / name)
        (runs()[0] / name).touch()
    output = quick("--max_steps=8", "--resume")
    assert output.count("Cannot write TensorBoard") == output.count("Cannot write the sample images") == 1
    assert steps_saved(runs()[0])[-1] == 8


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failed_write_to_tensorboard_does_not_end_the_run(quick, monkeypatch):
    def fill():
        raise OSError(28, os.strerror(28))

    on_call(monkeypatch, RecordWriter, "write", 6, fill)
    output = quick("--max_steps=6", "--log_every_n_steps=1")
    assert output.count("Cannot write TensorBoard") == 1 and steps_saved(runs()[0])[-1] == 6


def test_a_changed_list_of_files_is_named_on_resume(quick):
    quick("--max_steps=0")
    assert " list was " not in quick("--max_steps=0", "--resume")
    write_list("train.json", [f"片段/clip {number}.mp4" for number in (0, 1, 2, 4)])
    output = quick("--max_steps=0", "--resume")
    assert "The training list was 4 files" in output and "validation list" not in output
