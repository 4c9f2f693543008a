"""A run that is broken off and resumed ends as an unbroken one does."""

import os
import shutil
import signal
import time
from pathlib import Path

import filelock
import torch
from child_processes import quick_context
from tiny_runs import (
    EVERY_UPDATE,
    LOSS,
    SMALL,
    WORDS,
    assert_same_state,
    final_state,
    run_as_job,
    runs,
    steps_saved,
)

from surestep.train import checkpoints

# Into the GAN phase and a second epoch.
GAN = f"{LOSS}.disc_start=5"
RECIPE = (GAN, EVERY_UPDATE)


def test_a_resumed_run_ends_as_an_unbroken_one(train):
    train(GAN, "--max_steps=12", "-l", "unbroken")
    for steps in (2, 6, 12):
        output = train(*RECIPE, f"--max_steps={steps}", "--resume")
    assert "Resuming at step 6" in output and "trainer.max_steps was 6, and is now 12" in output
    assert len(runs()) == 1
    assert_same_state(final_state(), final_state("unbroken"))


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline, Path("output").read_text()
        time.sleep(0.002)


def latest_step():
    return max((step for run in Path("logs").glob("*") for step in steps_saved(run)), default=0)


def test_signals_lose_nothing(train):
    words = (*RECIPE, *SMALL, "data.params.num_workers=1", "--max_steps=40", "--resume=True")
    script = Path(__file__).parents[2] / "scripts" / "train_vae.py"
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        before = latest_step()
        # Unless it is killed, it has only the signal to make it save.
        saving = [] if number == signal.SIGKILL else [f"{EVERY_UPDATE}000"]
        (log := Path("output")).write_text("")
        argv = [script, *WORDS[1:], *words, *saving]
        process = quick_context().Process(target=run_as_job, args=(argv, log, torch.get_num_threads()))
        process.start()
        try:
            wait_for(lambda: " loss " in Path("output").read_text(), process)
            if number == signal.SIGKILL:
                wait_for(
                    lambda before=before: (
                        latest_step() > before and any(Path("logs").glob("*/checkpoints/.partial"))
                    ),
                    process,
                )
            os.killpg(process.pid, number)  # To its workers too, as a terminal or a scheduler does.
            process.join(60)
            assert process.exitcode == (-number if number == signal.SIGKILL else 128 + number)
        finally:
            process.kill()
        assert before < latest_step() < 40 and "Traceback" not in Path("output").read_text()
    train(*words)
    train(GAN, *SMALL, "--max_steps=40", "-l", "unbroken")
    assert_same_state(final_state(), final_state("unbroken"))
    assert not any(Path("logs").rglob(".partial"))


def test_resume_takes_this_configs_latest_run(quick):
    Path("other").mkdir()
    shutil.copy("cogvideox.yaml", "other")
    quick("--max_steps=2")
    quick("--max_steps=4", "--resume=False", "-n", "second")
    quick("--max_steps=6", "-b", "other/cogvideox.yaml")
    assert "Resuming at step 4" in quick("--max_steps=8", "--resume")
    assert "Resuming at step 2" in quick("--max_steps=4", "--resume", runs()[0])
    assert [steps_saved(run)[-1] for run in runs()] == [4, 8, 6]


def test_an_earlier_checkpoint_starts_a_run_of_its_own(quick):
    quick("--max_steps=6")
    expected = final_state()
    assert "Resuming at step 2" in quick(
        "--max_steps=6", "--resume", checkpoints.list_checkpoints(runs()[0])[0]
    )
    assert [steps_saved(run) for run in runs()] == [[2, 4, 6], [4, 6]]
    assert_same_state(final_state(), expected)


def test_a_damaged_checkpoint_never_means_starting_over(quick, assert_refused):
    quick("--max_steps=4")
    expected, (older, newer) = final_state(), checkpoints.list_checkpoints(runs()[0])
    newer.write_bytes(newer.read_bytes()[:1000])
    output = quick("--max_steps=4", "--resume")
    assert f"{newer} is damaged" in output and "Resuming at step 2" in output
    assert_same_state(final_state(), expected)
    for path in (older, newer):
        path.write_bytes(b"")
    assert_refused(*WORDS, *SMALL, "--resume", saying="every checkpoint")


def test_a_full_disk_leaves_the_last_checkpoint_whole(quick, assert_refused, monkeypatch):
    def fill(contents, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    quick("--max_steps=2")
    expected = final_state()
    monkeypatch.setattr(torch, "save", fill)
    assert_refused(*WORDS, *SMALL, "--max_steps=4", "--resume", saying="No space left")
    assert_same_state(final_state(), expected)
    assert len(list((runs()[0] / "checkpoints").iterdir())) == 1


def test_a_run_that_is_still_going_is_not_resumed(quick, assert_refused, monkeypatch):
    quick("--max_steps=2")
    monkeypatch.setattr("surestep.train.command.LOCK_SECONDS", 0)
    with filelock.FileLock(runs()[0] / ".lock"):
        assert_refused(*WORDS, *SMALL, "--resume", saying="still training")


def test_a_newer_format_is_refused(quick, assert_refused):
    quick("--max_steps=2")
    torch.save(
        {"surestep_format": checkpoints.CHECKPOINT_FORMAT + 1}, runs()[0] / "checkpoints/step=00000004.ckpt"
    )
    assert_refused(*WORDS, *SMALL, "--resume", saying="needs a newer surestep")
