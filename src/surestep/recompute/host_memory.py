"""Pinned host memory for offloaded tensors, and the copies to and from it."""

import mmap
from typing import Any, NamedTuple, Protocol

import psutil
import torch
from torch import Tensor

from surestep.weights.streaming.gpu import CudaGpu, Gpu

# Pinned memory cannot be swapped out, so the last of the RAM is left to the system.
_RAM_LEFT_FREE = 2**30


class TwoWayGpu(Gpu, Protocol):
    def download(self, host: Tensor, source: Tensor) -> Any:
        """Like `upload`, and in the same queue."""

    def wait_for_all(self) -> None:
        """Work issued from now on runs after every copy."""


class _Copy(NamedTuple):
    done: torch.cuda.Event
    issuer: torch.cuda.Stream


class _CudaGpu(CudaGpu):
    def empty(self, nbytes: int) -> Tensor:
        # Every copy is waited for before its memory is freed. `record_stream` would only delay the reuse.
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def upload(self, target: Tensor, host: Tensor) -> _Copy:
        return _Copy(super().upload(target, host), torch.cuda.current_stream(self.device))

    def download(self, host: Tensor, source: Tensor) -> _Copy:
        return self.upload(host, source)

    def wait(self, event: _Copy) -> None:
        # Freed memory returns to the stream that allocated it, and a graph may be dropped on any other.
        event.issuer.wait_event(event.done)
        super().wait(event.done)

    def wait_for_all(self) -> None:
        self._stream.synchronize()


def gpu_of(device: torch.device) -> TwoWayGpu | None:
    return _CudaGpu(device) if device.type == "cuda" else None


class HostBuffer:
    def __init__(self, gpu: TwoWayGpu, nbytes: int) -> None:
        # The mapping is shared, or Linux would copy the pinned pages for each data worker that is forked.
        mapping = mmap.mmap(-1, nbytes + -nbytes % mmap.PAGESIZE)
        with torch.inference_mode(False):
            pages = torch.frombuffer(mapping, dtype=torch.uint8)
            self.bytes = pages[:nbytes]
        gpu.pin(pages, self)  # If the system refuses, the copies are slower but still in order.


class HostPool:
    """Pinning is slow, so a buffer serves the next tensor of its size. That is safe with one queue."""

    def __init__(self, gpu: TwoWayGpu) -> None:
        self._gpu = gpu
        self._free: list[HostBuffer] = []
        self.nbytes = self._in_use = self._most_in_use = 0

    def take(self, nbytes: int) -> HostBuffer | None:
        """None if the RAM is full."""
        buffer = next((free for free in self._free if free.bytes.nbytes == nbytes), None)
        if buffer is not None:
            self._free.remove(buffer)
        elif self._make_room(nbytes):
            buffer = HostBuffer(self._gpu, nbytes)
            self.nbytes += nbytes
        else:
            return None
        self._in_use += nbytes
        self._most_in_use = max(self._most_in_use, self._in_use)
        return buffer

    def give_back(self, buffer: HostBuffer) -> None:
        self._in_use -= buffer.bytes.nbytes
        self._free.append(buffer)

    def _make_room(self, nbytes: int) -> bool:
        """Clips of ever new sizes must not fill the RAM, but the encoder's and the decoder's buffers stay."""
        while self._free and (self.nbytes > 2 * self._most_in_use or spare_ram() < nbytes):
            self.nbytes -= self._free.pop(0).bytes.nbytes
        return spare_ram() >= nbytes


def spare_ram() -> int:
    return psutil.virtual_memory().available - _RAM_LEFT_FREE
