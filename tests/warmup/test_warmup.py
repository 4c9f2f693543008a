"""A warm-up file spares the next start its compiling and its first calls, and can do no harm."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import tiny_pipelines
import torch
from tiny_pipelines import draw

import surestep
from surestep.utils.metrics import distance


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with pytest.MonkeyPatch.context() as patch:  # The autouse fixtures start only after this one.
        patch.setenv("TRITON_CACHE_DIR", str(folder / "cache"))
        patch.delenv("SURESTEP_DISABLE", raising=False)
        patch.delenv("SURESTEP_KERNELS", raising=False)
        draw(pipe := surestep.accelerate(tiny_pipelines.sd()))
        surestep.save_warmup(pipe, folder / "new folder" / "warmup")
    return folder / "new folder" / "warmup"


@pytest.fixture
def saved(saved_once, tmp_path):
    return Path(shutil.copy(saved_once, tmp_path))


@pytest.fixture(scope="module")
def plain_image():
    return draw(tiny_pipelines.sd())


@pytest.fixture
def compile_ahead():
    """Compile the kernels into `TRITON_CACHE_DIR`, in a new process each time. Returns the variants."""
    pytest.importorskip("triton")
    argv = [sys.executable, Path(__file__).with_name("compile_on_request.py")]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    with Popen(argv, env=environment, stdin=PIPE, stdout=PIPE, text=True) as compiler:

        def compile_ahead():
            print(os.environ["TRITON_CACHE_DIR"], file=compiler.stdin, flush=True)
            return json.loads(compiler.stdout.readline())

        yield compile_ahead


def test_the_sizes_seen_are_run_under_other_weights(device, tmp_path):
    first = surestep.accelerate(tiny_pipelines.sdxl().to(device), strict=True)
    draw(first, 16), draw(first, 24)
    surestep.save_warmup(first, tmp_path / "warmup")
    pipe = tiny_pipelines.sdxl().to(device)
    for weight in pipe.unet.parameters():
        weight *= 1.1
    expected, random_state = draw(pipe), torch.get_rng_state()
    assert surestep.load_warmup(surestep.accelerate(pipe, strict=True), tmp_path / "warmup")
    report, on_gpu = surestep.report(pipe), device.type == "cuda"
    assert [report.parts[name].fast_calls for name in ("unet", "vae")] == [2 * (1 + on_gpu)] * 2
    assert torch.equal(torch.get_rng_state(), random_state)
    assert distance(draw(pipe), expected) < 1e-5 < 1e-2 < distance(draw(first), expected)
    assert surestep.report(pipe).parts["unet"].graphs_captured == report.graphs_captured == 2 * on_gpu


def test_kernels_are_not_compiled_again(compile_ahead, cache, tmp_path, monkeypatch):
    variants = compile_ahead()
    for name in (
        "__grp__other_kernel.json",
        "other_kernel.json",
        "other_kernel.cubin",
        "__triton_launcher.abi3.so",
    ):
        (cache / "OTHER").mkdir(exist_ok=True)
        (cache / "OTHER" / name).write_text("{}")
    surestep.save_warmup(torch.nn.Identity(), tmp_path / "warmup")
    cache.rename(tmp_path / "gone")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(moved := tmp_path / "elsewhere"))
    assert surestep.load_warmup(torch.nn.Identity(), tmp_path / "warmup")
    assert [file.name for file in (moved / "OTHER").iterdir()] == ["__triton_launcher.abi3.so"]
    assert compile_ahead() == variants
    assert any((tmp_path / "gone").rglob("*.ptx")) and not any(moved.rglob("*.ptx"))


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: pipe.to(torch.bfloat16),
        lambda pipe: pipe.unet.mid_block.register_forward_hook(lambda *_: pytest.fail("a hook saw noise")),
        surestep.restore,
    ],
)
def test_nothing_is_run_where_it_would_not_help(change, saved):
    change(pipe := surestep.accelerate(tiny_pipelines.sd()))
    assert surestep.load_warmup(pipe, saved) and surestep.report(pipe).parts["unet"].fast_calls == 0


def flip_a_byte(path):
    contents = bytearray(path.read_bytes())
    contents[60] ^= 1
    path.write_bytes(contents)


def rewrite(path, manifest, *members):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("surestep.json", json.dumps(manifest))
        for member in members:
            archive.writestr(member, "")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "damaged"),
        (flip_a_byte, ""),
        (lambda path: torch.save({"graph": torch.ones(2)}, path), "another program"),
        (lambda path: rewrite(path, {"format": 2}), "newer surestep"),
        (lambda path: rewrite(path, {"format": 1, "calls": {}}, "kernels/../escaped"), "no name for a file"),
    ],
)
def test_a_bad_file_gets_a_warning_and_a_normal_start(damage, message, saved, plain_image, tmp_path):
    damage(saved)
    pipe = surestep.accelerate(tiny_pipelines.sd(), strict=True)
    with pytest.warns(UserWarning, match=f"starts without .*warmup.*{message}"):
        assert not surestep.load_warmup(pipe, saved)
    assert distance(draw(pipe), plain_image) < 1e-5 and surestep.report(pipe).fast_calls == 3
    assert not (tmp_path / "escaped").exists()


def test_a_file_of_another_architecture_gets_a_warning(saved):
    pipe = surestep.accelerate(tiny_pipelines.sdxl())
    with pytest.warns(UserWarning, match="starts without"):
        assert not surestep.load_warmup(pipe, saved)
    assert distance(draw(pipe), draw(tiny_pipelines.sdxl())) < 1e-5
    assert (surestep.report(pipe.unet).fast_calls, surestep.report(pipe).fallbacks) == (2, [])


def test_format_1_still_opens(tmp_path, cache):
    latent = {"shape": [1, 4, 8, 8], "dtype": "float32", "device": "cpu"}
    arguments = {"tuple": [{"tuple": [latent]}, {"dict": {"latent_embeds": None}}]}
    calls = {"vae.decoder": [{"device": "cpu", "dtype": "torch.float32", "arguments": arguments}]}
    rewrite(tmp_path / "warmup", {"format": 1, "calls": calls}, "kernels/ABC/cuda_utils.so")
    pipe = surestep.accelerate(tiny_pipelines.sd())
    assert surestep.load_warmup(pipe, tmp_path / "warmup") and surestep.report(pipe).fast_calls == 1
