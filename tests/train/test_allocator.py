"""The allocator's settings. They hold for a whole process, so the real ones are tried in a new one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from surestep.train import allocator
from surestep.utils import torch_private

EXPANDABLE, UNSPLIT = "expandable_segments:True", "expandable_segments:False,max_split_size_mb:512"
LIMITED = """
import torch
from surestep.recompute.host_memory import gpu_of
from surestep.train.allocator import limit_vram

device = torch.device("cuda", 0)
limit_vram(device, 2**27)
print(gpu_of(device).capacity() < 2**28, int(torch.ones(2**22, device=device).sum()))
try:
    torch.empty(2**28, dtype=torch.uint8, device=device)
except torch.OutOfMemoryError:
    print("full")
"""


def refuse():
    raise RuntimeError("CUDA driver error")


@pytest.mark.parametrize(
    ("snapshot", "users_own", "expected"),
    [
        (lambda: [{"is_expandable": True}], "", [EXPANDABLE]),
        (lambda: [{"is_expandable": False}], "", [EXPANDABLE, UNSPLIT]),
        (refuse, "", [EXPANDABLE, UNSPLIT]),
        (refuse, "backend:cudaMallocAsync", []),
    ],
)
def test_expandable_segments_are_used_where_they_work(snapshot, users_own, expected, monkeypatch):
    made = []
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", users_own)
    monkeypatch.setattr(torch_private, "set_allocator_settings", made.append)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", snapshot)
    allocator.avoid_fragmentation(torch.device("cpu"))
    assert made == expected


@pytest.mark.parametrize(("name", "index"), [("cuda", 3), ("cuda:1", 1)])
def test_the_cap_goes_to_the_named_gpu_or_else_the_current_one(name, index, monkeypatch):
    caps = []
    monkeypatch.setattr(torch.cuda.memory, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80))
    monkeypatch.setattr(torch._C, "_cuda_setMemoryFraction", lambda *cap: caps.append(cap), raising=False)
    allocator.cap_vram(torch.device(name), 20)
    assert caps == [(0.25, index)]


@pytest.mark.gpu
def test_vram_limits_the_process():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    done = subprocess.run(
        [sys.executable, "-c", LIMITED], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.split() == ["True", str(2**22), "full"], done.stderr
