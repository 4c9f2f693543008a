"""Capture and replay on a CUDA device."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from surestep.blocks.side_stream import SideStream
from surestep.utils import torch_private

_latest_streams: dict[torch.device, torch.cuda.Stream] = {}


class CudaGraph:
    def __init__(self, device: torch.device, sibling: Any) -> None:
        self._device, self._pool = device, sibling and sibling.graph.pool()
        with torch.cuda.device(device):
            # What the uncaptured call left in the allocator's cache is of no use to the graph's own pool.
            torch.cuda.empty_cache()
            self.graph = torch.cuda.CUDAGraph()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(_stream(self._device, "main")), _collector_paused():
                self.graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    yield
                except BaseException as error:
                    if uses_malloc_async(self._device):
                        traceback.clear_frames(error.__traceback__)  # Their tensors must go now.
                    raise
                finally:
                    self.graph.capture_end()

    def wait_for_others(self) -> None:
        latest = _latest_streams.get(self._device)
        # By its handle, since the GPU is idle while a stream's object is built.
        if latest is not None and latest.cuda_stream == torch_private.current_stream(self._device.index):
            return
        stream = torch.cuda.current_stream(self._device)
        if latest is not None:
            stream.wait_stream(latest)
        _latest_streams[self._device] = stream

    def replay(self) -> None:
        self.graph.replay()


def uses_malloc_async(device: torch.device) -> bool:
    """ComfyUI's default allocator. Under it, a tensor that outlives a failed capture aborts the process."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold an old graph, and destroying one breaks the capture that is under way."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def side_stream(device: torch.device) -> SideStream | None:
    """Only within a capture: outside one, switching streams costs the host more than it saves the GPU."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    # That allocator would end the branch with its frees, which nothing joins.
    return SideStream(_stream(device, "side")) if is_capturing and not uses_malloc_async(device) else None


@cache
def _stream(device: torch.device, role: str) -> torch.cuda.Stream:
    # The same ones for the whole process: cuBLAS keeps a workspace for every stream that it meets.
    return torch.cuda.Stream(device)
