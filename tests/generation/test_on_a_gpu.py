"""In the dtypes that a GPU gets, and with CUDA graphs."""

from dataclasses import replace

import numpy as np
import pytest
import tiny_loras
import tiny_pipelines
import torch
from safetensors.torch import save_file

import surestep
from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup

pytestmark = pytest.mark.gpu
CAT = Request("", "a cat", steps=3, size=(16, 16))


@pytest.fixture
def no_gpu():
    """In place of the fixture that hides the GPU from this folder's tests."""


def pixels(runner, request, on_step=None):
    return np.stack(runner.run(request, on_step).clips[0]).astype(int)


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "wan"])
def test_a_result_is_near_the_cpus_and_survives_a_cancelled_run(name, saved):
    def cancel(done, total):
        if done == 2:
            raise InterruptedError

    request = replace(CAT, frames=5) if name == "wan" else CAT
    runner = Runner(Setup(saved(name), device="cuda"), print)
    first = pixels(runner, request)
    with pytest.raises(InterruptedError):
        pixels(runner, replace(request, seed=1), cancel)
    other = pixels(runner, replace(request, seed=1))
    assert np.array_equal(pixels(runner, request), first) and np.abs(other - first).mean() > 3
    report = surestep.report(runner.pipe).parts["unet" if "sd" in name else "transformer"]
    assert report.fast_calls > 0 and report.plain_calls == 0

    # The noise depends on the dtype, so the CPU takes the GPU's.
    dtype = "fp16" if "sd" in name else "bf16"
    on_cpu = pixels(Runner(Setup(saved(name), device="cpu", dtype=dtype), print), request)
    assert np.abs(first - on_cpu).mean() < 0.25 * np.abs(other - first).mean()


def test_a_lora_and_an_edit_leave_nothing_behind(saved, tmp_path, photo):
    save_file(tiny_loras.kohya_layout(tiny_pipelines.sd(), seed=0), tmp_path / "ink.safetensors")
    runner = Runner(
        Setup(saved("sd"), device="cuda", loras=(("ink", str(tmp_path / "ink.safetensors")),)), print
    )
    requests = [CAT, replace(CAT, loras=(("ink", 1.0),)), replace(CAT, image=photo, scheduler="euler-a")]
    first, *others = results = [pixels(runner, request) for request in requests]
    assert all(np.abs(other - first).max() > 3 for other in others)
    for request, result in zip(requests[::-1], results[::-1], strict=True):
        assert np.array_equal(pixels(runner, request), result)
    assert runner.pipe.unet.dtype == torch.float16 and surestep.report(runner.pipe).graphs_captured > 0
