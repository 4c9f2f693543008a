"""The few things that streaming asks of a GPU, so that tests can simulate one."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

# Outside PyTorch's allocator: kernels that have yet to be loaded, and the libraries' own memory.
_HEADROOM = 512 * 2**20
_PORTABLE = 1


class Gpu(Protocol):
    device: torch.device

    def empty(self, nbytes: int) -> Tensor:
        """Bytes to upload into."""

    def pin(self, host: Tensor, owner: object) -> bool:
        """Page-lock whole pages for as long as `owner` lives. False if the system refuses."""

    def upload(self, target: Tensor, host: Tensor) -> Any:
        """Start a copy once the work issued so far is done. Copies arrive in order. Returns its event."""

    def wait(self, event: Any) -> None:
        """Work issued from now on runs after that copy."""

    def capacity(self) -> int:
        """The most that this process can reserve now."""

    def allocated(self) -> int: ...

    def reserved(self) -> int: ...

    def empty_cache(self) -> None: ...


class CudaGpu:
    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)

    def empty(self, nbytes: int) -> Tensor:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        memory.record_stream(self._stream)  # Or it could be reused while a copy is still under way.
        return memory

    def pin(self, host: Tensor, owner: object) -> bool:
        # `pin_memory` would round each buffer up to a power of two, and never give it back.
        with torch.cuda.device(self.device):
            if int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, _PORTABLE)):
                self._clear_error()
                return False
        weakref.finalize(owner, _unpin, host, self._stream).atexit = False
        return True

    def upload(self, target: Tensor, host: Tensor) -> Any:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            target.copy_(host, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def capacity(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        cap = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(free + self.reserved() - _HEADROOM, cap)

    def allocated(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]["current"]

    def reserved(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.device)["reserved_bytes"]["all"]["current"]

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def _clear_error(self) -> None:
        """CUDA keeps it for the next launch, and PyTorch offers no other way to take it."""
        try:
            torch.empty(1, device=self.device).zero_()
        except RuntimeError:
            return


def _unpin(host: Tensor, stream: torch.cuda.Stream) -> None:
    stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def default_gpu() -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    return CudaGpu(torch.device("cuda", torch.cuda.current_device()))
