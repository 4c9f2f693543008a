"""A machine on which the kernels cannot run costs speed and one warning, never the result."""

import os
import subprocess
import sys
import warnings

import pytest
import tiny_pipelines
import torch
from tiny_models import noise
from tiny_pipelines import draw
from tiny_vaes import build_vae

import surestep
from surestep.ops import backend
from surestep.runtime import support
from surestep.utils.metrics import distance


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler"),
        PermissionError(13, "Permission denied", ".triton"),
        ImportError("__triton_launcher.so: invalid ELF header"),
    ],
    ids=["no compiler", "unwritable cache", "corrupt cache"],
)
def test_kernels_that_cannot_be_built_cost_one_warning(error, new_machine, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr("surestep.kernels.launch.Kernel.__call__", fail)
    pipe = tiny_pipelines.sd().to(new_machine)
    expected = draw(pipe)
    surestep.accelerate(pipe)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(distance(draw(pipe), expected) < 1e-5 for _ in range(2))
    (warning,) = (str(warning.message) for warning in caught if "surestep" in str(warning.message))
    assert str(error) in warning and str(error) in str(surestep.report(pipe))
    report = surestep.report(pipe)
    assert (report.plain_calls, report.blocks_fast) == (0, report.blocks_total)
    with pytest.raises(surestep.SurestepError, match="goes without the kernel"):
        draw(surestep.accelerate(pipe, strict=True))


_DRAW_TWICE = """
import torch
from tiny_models import Twins
with torch.no_grad():
    twins = Twins("vae-decode", "cuda", torch.float16, strict=False)
    twins.agree(calls=2)
assert (twins.report.fast_calls, twins.report.blocks_fast) == (2, twins.report.blocks_total)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["no compiler", "unwritable cache", "corrupt cache", "corrupt kernels"])
def test_a_really_broken_machine_costs_one_warning(fault, tmp_path):
    cache = tmp_path / "cache"
    settings = {"TRITON_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}

    def count_warnings():
        run = subprocess.run(
            [sys.executable, "-c", _DRAW_TWICE], env=os.environ | settings, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        return run.stderr.count("UserWarning: surestep")

    if fault == "no compiler":
        settings["CC"] = str(tmp_path / "missing")
    elif fault == "unwritable cache":
        cache.touch()  # No folder can be made within a file, even by root.
    else:
        assert count_warnings() == 0
        for file in cache.rglob("*.cubin" if fault == "corrupt kernels" else "*.*"):
            file.write_bytes(b"damaged" * 100)
    assert count_warnings() == 1


@pytest.mark.parametrize("fault", ["failed with .*no compiler", "is off by"])
def test_training_without_sound_kernels_costs_one_warning(fault, new_machine, monkeypatch):
    def launch(kernel, device, programs, buffers, *args, **kwargs):
        if "compiler" in fault:
            raise RuntimeError("no compiler")
        buffers[-1].fill_(1)

    def gradient(vae):
        clip = noise(1, 3, 9, 16, 16).to(new_machine).requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(vae(clip).sample.square().sum(), clip)[0]

    monkeypatch.setattr("surestep.kernels.launch.Kernel.__call__", launch)
    vae = build_vae("cogvideox").to(new_machine)
    expected = gradient(vae)
    with pytest.warns(UserWarning, match=f"uses PyTorch's operations in place of .*{fault}") as caught:
        assert distance(gradient(surestep.low_memory(vae)), expected) < 1e-3
    assert len(caught) == 1


def test_a_gpu_older_than_ampere_takes_the_pytorch_forms(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    # A GPU that no other test has, since the answer is kept.
    assert backend.why_no_kernels(torch.device("cuda", 75)) == "the GPU is older than Ampere"


@pytest.mark.parametrize("fault", ["old", "moved"])
def test_an_unsupported_diffusers_costs_speed_and_one_warning(fault, monkeypatch, request, command):
    pipe = tiny_pipelines.sd()
    expected = draw(pipe)
    if fault == "old":
        monkeypatch.setattr("diffusers.__version__", "0.30.3")
    else:
        monkeypatch.setitem(sys.modules, "surestep.runtime.attachment", None)
    support.why_unsupported.cache_clear()
    request.addfinalizer(support.why_unsupported.cache_clear)
    with pytest.warns(UserWarning, match="leaves every model as it is, since .*diffusers") as caught:
        assert surestep.accelerate(pipe) is pipe
    assert len(caught) == 1 and torch.equal(draw(surestep.restore(pipe)), expected)
    assert "is left as it was, since" in str(surestep.report(pipe))
    for demand in (lambda: surestep.accelerate(pipe, strict=True), lambda: surestep.low_memory(pipe.vae)):
        with pytest.raises(surestep.SurestepError, match="diffusers"):
            demand()
    status, output, _ = command("doctor")
    assert status == 0 and "leaves every model as it is" in output
