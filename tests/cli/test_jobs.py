"""`surestep generate --prompts`, alone and in two processes."""

import json
from pathlib import Path

import pytest
import tiny_pipelines
import torch
from child_processes import run_as_ranks, torchrun
from PIL import Image

import surestep
from surestep.generation.checkpoints import Checkpoint
from surestep.generation.manifest import MANIFEST_NAME
from surestep.generation.naming import Namer
from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup

SMALL = ("--steps", "2", "--size", "16x16")
# The process that gets the prompt "fatal" dies silently.
CRASHING = """
import os
from surestep.cli import app
from surestep.generation.runner import Runner

def run_or_die(runner, request, *args, run=Runner.run):
    if request.prompt == "fatal":
        os._exit(9)
    return run(runner, request, *args)

Runner.run = run_or_die
app.main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_pipelines.sd().save_pretrained(folder)
    return folder


@pytest.fixture
def run(command, model, monkeypatch):
    """Write a list, and work through it on the CPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name, content, *argv):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return command("generate", model, "--prompts", name, *SMALL, *argv)

    return run


def files(folder="surestep-out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != MANIFEST_NAME}


def as_lines(*records):
    return "\n".join(record if isinstance(record, str) else json.dumps(record) for record in records)


def test_each_line_gives_what_a_single_run_does(run, command, model):
    status, output, _ = run("list.txt", "a cat\n\n  {a dog}\na cat\n", "--seed", 5)
    assert status == 0 and output.endswith("surestep-out: 3 written\n")
    made = [Path(line.split()[-1]) for line in output.splitlines()[:3]]
    assert [path.name[:6] for path in made] == ["a-cat-", "a-dog-", "a-cat-"]
    for path, (prompt, seed) in zip(made, [("a cat", 5), ("{a dog}", 5), ("a cat", 6)], strict=True):
        command("generate", model, "--prompt", prompt, "--seed", seed, *SMALL)
        assert path.read_bytes() == Path("surestep.png").read_bytes()
    assert len(set(files().values())) == 3


def test_a_rerun_skips_what_is_done_and_redoes_what_was_edited(run, monkeypatch):
    run("list.txt", "a cat\na dog")
    assert run("list.txt", "a cow\na dog\na cat")[1].endswith("1 written, 2 already there\n")
    assert run("list.txt", "a cow", "--steps", 3)[1].endswith("1 written\n")
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("loaded a model that no job needs"))
    assert run("list.txt", "a cow")[:2] == (0, "surestep-out: 1 already there\n")


def test_names_stay_as_they_are_so_that_a_later_release_skips_the_same_files():
    request = Request("someone/model", "A cat, asleep.", None, 20, (64, 32), None, 7, None)
    assert Namer(Setup(request.model)).stem_for(request) == "a-cat-asleep-5e2620f3007b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_from_any_editor(encoding, run):
    assert run("list.txt", "一只猫\r\nun café\u2028noir\r\n".encode(encoding))[0] == 0
    assert sorted(name.rpartition("-")[0] for name in files()) == ["un-café-noir", "一只猫"]


def test_objects_override_the_options_and_find_images_beside_the_list(run):
    Path("lists").mkdir()
    Image.radial_gradient("L").save("lists/start.png")
    records = [
        {"prompt": "a cat", "image": "start.png", "steps": 4},
        {"prompt": "a cat", "size": "24x8", "count": 2, "out": "wide.png", "seed": None},
        '"a dog"',
    ]
    assert run("lists/list.jsonl", as_lines(*records), "--out", "a/b")[1].endswith("3 written\n")
    assert Image.open("a/b/wide.png").size == (48, 8)
    Image.linear_gradient("L").save("lists/start.png")
    assert run("lists/list.jsonl", as_lines(*records), "--out", "a/b")[1].endswith(
        "1 written, 2 already there\n"
    )


def test_a_bad_line_costs_only_its_job(run):
    bad = {
        '{"prompt": "a': "not JSON",
        "[1]": "neither a prompt nor an object",
        '{"promt": "a"}': "unknown key 'promt'",
        '{"prompt": "a", "seed": "7"}': "seed must be an integer, not '7'",
        '{"prompt": "a", "steps": 0}': "steps must be at least 1",
        '{"prompt": "a", "size": "12x12"}': "size must be in multiples of 8",
        '{"prompt": "a", "frames": 3}': "takes no frames",
        '{"prompt": "a", "image": "missing.png"}': "cannot read",
        '{"prompt": "a", "steps": 5000}': "steps must be at most 1000",
        '{"prompt": "a", "out": "../a.png"}': "with no folder",
        '{"prompt": "a", "out": "a.mp4"}': "name a .png",
        '{"prompt": "a", "out": "First.png"}': "line 1 already writes",
        "{}": "needs prompt",
    }
    content = as_lines({"prompt": "a cat", "out": "first.png"}, *bad, '"a dog"').encode() + b"\n\xff\n"
    status, _, errors = run("list.jsonl", content)
    reported = dict(line.split(": ", 2)[1:] for line in errors.splitlines() if line.startswith("surestep: "))
    for number, message in enumerate([*bad.values()], 2):
        assert message in reported[f"line {number}"]
    assert not any("--" in message for text in reported.values())
    assert reported[f"line {len(bad) + 3}"] == "it is not UTF-8"
    assert (status, reported["surestep-out"], len(files())) == (1, f"2 written, {len(bad) + 1} failed", 2)


def test_a_file_is_complete_or_absent(run, monkeypatch):
    def write_half(path, content, write=Path.write_bytes):
        if not path.name.startswith(".partial"):
            return write(path, content)
        write(path, content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    status, _, errors = run("list.txt", "a cat")
    assert (status, files()) == (1, {}) and "No space left" in errors


@pytest.mark.filterwarnings("ignore:surestep.*runs in fp32")
def test_one_jobs_fp32_retry_does_not_reach_the_next(run, monkeypatch):
    from surestep.utils import arguments

    load, run_pipeline, are_finite = Checkpoint.load, Runner.run, arguments.are_finite
    forced = []

    def overflow_once(runner, request, *args):
        forced.extend([False] * (request.prompt == "huge"))
        return run_pipeline(runner, request, *args)

    monkeypatch.setattr(Checkpoint, "load", lambda *args: load(*args).to(torch.float16))
    monkeypatch.setattr(Runner, "run", overflow_once)
    monkeypatch.setattr(arguments, "are_finite", lambda sizes: forced.pop() if forced else are_finite(sizes))
    with pytest.warns(UserWarning, match="runs in fp32"):
        run("list.txt", "huge\na cat")
    run("list.txt", "a cat", "--out", "alone")
    assert files("alone").items() < files().items()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--prompts missing.txt", "cannot read missing.txt"),
        ("--prompts empty.txt", "holds no prompts"),
        ("--prompts list.txt --prompt a", "not both"),
        ("--prompts list.txt --out list.txt", "cannot make the folder"),
    ],
)
def test_a_bad_request_gets_one_line(argv, message, assert_refused, model):
    Path("empty.txt").write_text("\n")
    Path("list.txt").write_text("a cat")
    assert_refused("generate", model, *argv.split(), saying=message)


@pytest.fixture
def one_thread():
    """As in the child processes: the order of a sum depends on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_two_processes_write_what_one_does(run, model, one_thread):
    run("list.txt", "\n".join(["a cat", "a dog", "a cow"] * 4), "--out", "alone")
    launch = ["--standalone", "--nproc_per_node=2", "--redirects=1", "--log-dir=logs"]
    main = Path(surestep.__file__).with_name("__main__.py")
    status, errors = torchrun(*launch, main, "generate", model, "--prompts", "list.txt", *SMALL)
    assert status == 0, errors
    outputs = [log.read_text() for log in Path("logs").rglob("stdout.log")]
    assert files() == files("alone") and "".join(outputs).count("12 written") == 1
    first, second = (output.count("wrote") for output in outputs)
    assert first + second == 12 and first and second


def test_the_death_of_a_process_ends_the_other_with_an_error(command, model):
    """Without torchrun, which would stop it: that cannot reach a process on another machine."""
    Path("crashing.py").write_text(CRASHING)
    Path("list.txt").write_text("a cat\nfatal\na dog")
    statuses, errors = run_as_ranks(
        ["crashing.py", "generate", model, "--prompts", "list.txt", *SMALL], {}, {}
    )
    assert sorted(statuses) == [1, 9] and "another process has died" in errors
