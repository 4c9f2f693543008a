"""CUDA graphs under ComfyUI's default allocator, which aborts the process where the usual one would raise."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import Twins

import surestep
from surestep.runtime.executors import graphs
from surestep.utils.metrics import distance


def use_graphs_in_every_way():
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    twins = Twins("sdxl", "cuda", torch.float16, graphs=True)
    twins.follow(lambda model: model.conv_in.weight.data.mul_(-1))
    twins.agree((2, 16, 8), calls=3)
    assert twins.report.graphs_captured >= 2
    surestep.restore(twins.fast)

    twins, of = Twins("sdxl", "cuda", torch.float16, graphs=True, strict=False), graphs.Outcome.of

    def fail_in_a_capture(*args):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a fault")
        return of(*args)

    graphs.Outcome.of = fail_in_a_capture
    twins.agree(calls=4)
    assert twins.report.graphs_captured == 0 and "a fault" in str(twins.report)


@pytest.mark.gpu
def test_graphs_replay_and_a_failed_capture_is_survived():
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "PYTHONPATH": paths}
    environment = {name: value for name, value in os.environ.items() if name != "PYTORCH_ALLOC_CONF"}
    done = subprocess.run(
        [sys.executable, __file__], env=environment | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture
def as_if_async(cpu_graphs, monkeypatch):
    monkeypatch.setattr(graphs, "uses_malloc_async", lambda device: True)


def test_outputs_from_before_the_capture_follow_each_replay(as_if_async):
    twins = Twins("sdxl", graphs=True)
    before = twins.agree(calls=3)
    assert distance(twins.agree(timestep=3), before) > 10 * twins.tolerance
    assert twins.report.graphs_captured == 1


def test_only_our_own_code_is_captured(as_if_async):
    cpu = torch.device("cpu")
    assert graphs.can_capture(cpu, only_our_code=True) and not graphs.can_capture(cpu)


if __name__ == "__main__":
    with torch.no_grad():
        use_graphs_in_every_way()
