# ruff: noqa: N802
"""Memory is in MiB."""

from types import SimpleNamespace

import psutil
import torch


def GetCUDAMemoryUsed() -> int:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) // 2**20


def GetCPUMemoryUsed() -> int:
    return psutil.Process().memory_info().rss // 2**20


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


eager = SimpleNamespace(Sync=_wait)
