"""Lists as people save them, and what a batch leaves in its folder."""

import errno
import json
import threading
from pathlib import Path

import pytest
from PIL import Image

from surestep import SurestepError
from surestep.generation import writing
from surestep.generation.job_lists import read_jobs
from surestep.generation.manifest import MANIFEST_NAME
from surestep.generation.naming import Namer
from surestep.generation.request import Request
from surestep.generation.runner import Result, Runner, Setup

CAT, DOG = Request("", 'a "cat", asleep', steps=20, guidance=7.5), Request("", "un chien; très grand")
RECORDS = [{"prompt": CAT.prompt, "steps": 20.0, "guidance": 7.5}, DOG.prompt]


@pytest.fixture
def read(tmp_path):
    """Gives each job's request or the text of its error. The notices come last."""

    def read(name, content, **defaults):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        notices = []
        jobs = read_jobs(tmp_path / name, Request("", **defaults), notices.append)
        texts = [
            it.request if isinstance(it.request, Request) else f"{it.place}: {it.request}" for it in jobs
        ]
        return texts + list(map(str, notices))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,steps,guidance\n"a ""cat"", asleep",20,7.5\nun chien; très grand\n'),
        (
            "a.CSV",
            '\ufeff;;\r\nPrompt; STEPS;Guidance;\r\n"a ""cat"", asleep";20,00;7,5;\r\n;;;\r\n'
            '"un chien; très grand";;',
        ),
        ("a.csv", 'sep=;\rsteps;prompt;guidance\r20;a "cat", asleep;7.5\r\r;"un chien; très grand";\r'),
        (
            "a.tsv",
            'prompt\tsteps\tguidance\na "cat", asleep\t20\t7.5\nun chien; très grand\t\t'.encode("utf-16"),
        ),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_every_format_gives_the_same_jobs(name, content, read):
    assert read(name, content) == [CAT, DOG]


def test_a_title_above_the_header_is_no_prompt(read):
    job, notice = read("a.csv", "Shots for May;\n;\nSeed;Prompt\n7;a cat")
    assert job == Request("", "a cat", seed=7) and "above its header, which is line 3" in notice


def test_a_table_of_one_column_keeps_its_commas_with_or_without_a_header(read):
    rows = 'a cat, asleep\n"a dog, awake"\n"Jaws" poster\n'
    expected = [Request("", prompt) for prompt in ("a cat, asleep", "a dog, awake", '"Jaws" poster')]
    assert read("a.csv", f"Prompt\n{rows}") == expected
    *jobs, notice = read("a.csv", rows)
    assert jobs == expected and 'no column named "prompt"' in notice


def test_files_loras_and_arguments_in_a_table_and_in_json(read, tmp_path):
    (tmp_path / "ink.safetensors").touch()
    table = (
        "Prompt,Negative Prompt,image,image,lora,set,notes\na,b,1.png,2.png,ink.safetensors:0.5,eta=1,urgent"
    )
    record = {"prompt": "a", "negative_prompt": "b", "image": ["1.png", "2.png"]}
    record |= {"lora": "ink.safetensors:0.5", "set": {"eta": 1}}
    defaults = {"loras": (("other", 1.0),), "arguments": {"clip_skip": 2}}
    job, notice = read("a.csv", table, **defaults)
    assert [job] == read("a.jsonl", json.dumps(record), **defaults) and notice.endswith("job keys: notes")
    assert (job.images, job.negative_prompt) == ((tmp_path / "1.png", tmp_path / "2.png"), "b")
    assert (job.loras, job.arguments) == (
        ((str(tmp_path / "ink.safetensors"), 0.5),),
        {"clip_skip": 2, "eta": 1},
    )


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("a.csv", b'"a cat,1', "it is not CSV"),
        ("a.csv", b"a cat, asleep,1", "it has 3 cells, and the header 2"),
        ("a.csv", b"a cat,1.23457E+11", "seed must be an integer, not '1.23457E+11'"),
        ("a.csv", b"caf\xe9,1", "it is not UTF-8"),
        ("a.txt", b"a" * (2**20 + 1), "the limit is 1,048,576"),
        ("a.jsonl", b"[" * 10**5, "it is nested too deeply"),
        ("a.jsonl", b'{"seed": 1%s}' % (b"0" * 4000), "seed must be from 0"),
        ("a.jsonl", b'"\\ud800"', "prompt is not valid UTF-8"),
        ("a.jsonl", b'{"lora": [1]}', "lora must be a string or a list of strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_costs_only_its_job(name, line, message, read):
    header, good = b"prompt,seed" * (name == "a.csv"), b"dog" if name == "a.txt" else b'"dog"'
    bad, job = read(name, b"\n".join([header, line, good]))
    assert bad.startswith("line 2: ") and message in bad and len(bad) < 150 and job == Request("", "dog")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((f"a{suffix}", "a", f"it is a {suffix} file") for suffix in (".yaml", ".rtf", ".docx", ".xlsx")),
        ("a.txt", r"{\rtf1 a cat}", r"it is an \.rtf file"),
        ("a.json", '[\n"a",\n"b" "c"]', "not JSON at line 3"),
        ("a.csv", "prompt,step\na,2", "did you mean steps"),
        ("a.csv", "prompt,negative\na,b", "did you mean negative_prompt"),
        ("a.csv", "prompt,seed\n,\n", "holds no prompts"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(name, content, message, read):
    with pytest.raises(SurestepError, match=message):
        read(name, content)


def test_a_name_follows_every_setting_and_the_content_of_every_file(tmp_path):
    def names():
        fields = [{}, {"guidance": 2.0}, {"arguments": {"eta": 1}}, {"mask": file}, {"more_images": (file,)}]
        fields += [{"loras": ((str(file), scale),)} for scale in (1.0, 0.5)]
        requests = [Request("a/b", "a", tmp_path / "start", **each) for each in fields]
        return {Namer(Setup("a/b", quantize=it)).stem_for(each) for each in requests for it in (None, "fp8")}

    (file := tmp_path / "file").write_text("1")
    before = names()
    file.write_text("2")
    assert (len(before), len(before & names())) == (14, 6)


@pytest.fixture
def batch(command, weightless, monkeypatch):
    """Runs a list with a stand-in for the model. `batch.ran` has the prompts that reached it."""

    def run(runner, request):
        batch.ran.append(request.prompt)
        return Result(
            [[Image.new("RGB", (8, 8))]] * (request.count or 1), settings={"prompt": request.prompt}
        )

    def batch(content, *argv):
        Path("list.csv").write_text(content)
        return command("generate", model, "--prompts", "list.csv", "--out", "out", "--device", "cpu", *argv)

    batch.ran, model = [], weightless("FluxPipeline").setup.model
    monkeypatch.setattr(Runner, "load", lambda _: None)
    monkeypatch.setattr(Runner, "run", run)
    return batch


def manifest():
    return json.loads(Path("out", MANIFEST_NAME).read_bytes())["jobs"]


def test_the_manifest_has_every_job_and_keeps_earlier_files(batch):
    table = "prompt,out,count,image\ncat,cat.jpg,2\ndog,,,\x1b[2J.png\ncow,cow.webp"
    status, _, errors = batch(table, "--separate")
    assert status == 1 and "\x1b" not in errors and Image.open("out/cat-2.jpg").format == "JPEG"
    cat, dog, cow = manifest()
    assert cat == {"job": "line 2", "files": ["cat-1.jpg", "cat-2.jpg"], "settings": {"prompt": "cat"}}
    assert dog["job"] == "line 3" and "cannot read" in dog["error"]
    assert batch("prompt,out\nhen\nedited,cat.jpg", "--separate", "--format", "webp")[0] == 0
    assert (manifest()[0], manifest()[2]) == (cow | {"job": None}, cat | {"job": "line 3"})
    assert manifest()[1]["files"][0].endswith("-1.webp") and batch.ran == ["cat", "cow", "hen"]
    Path("out", MANIFEST_NAME).write_text('{"format": 2}')
    assert "in format 2" in batch("prompt\ncat")[2]


def test_a_file_is_encoded_while_the_next_job_runs(batch, monkeypatch):
    second_started, overlaps = threading.Event(), []

    def run(runner, request, run=Runner.run):
        if request.prompt == "dog":
            second_started.set()
        return run(runner, request)

    def encode(*args, encode=writing.encode_image):
        overlaps.append(second_started.wait(20))
        return encode(*args)

    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr(writing, "encode_image", encode)
    assert batch("prompt\ncat\ndog")[0] == 0 and overlaps == [True, True]


@pytest.mark.parametrize(("number", "ran"), [(errno.ENOSPC, 3), (errno.EIO, 6)])
def test_a_full_disk_stops_the_batch_and_another_failure_does_not(number, ran, batch, monkeypatch):
    def replace(partial, target, replace=Path.replace):
        if target.name.startswith("b-"):
            raise OSError(number, "it failed")
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", replace)
    status, _, errors = batch("\n".join(["prompt", *"abcdef"]))
    assert (status, len(batch.ran), "free some space" in errors) == (1, ran, number == errno.ENOSPC)
    assert manifest()[0]["files"][0].startswith("a-") and not list(Path("out").glob(".partial*"))
