"""GPUs that are full when a test says so, and on which a copy that is not waited for comes too late."""

import ctypes
import random
import weakref

import torch
from simulated_gpu import NAN_BYTE, SimulatedGpu

from surestep.recompute import host_memory

_CAPACITY = 2**40
_DELAY_CYCLES = 2_000_000


class _Scripted:
    """It ignores the real VRAM, which other processes share."""

    def __init__(self, *args):
        super().__init__(*args)
        # The chance that something does not fit.
        self.pressure, self._random = 0.0, random.Random(0)
        self.downloads = self.uploads = 0
        self.faults = []

    def capacity(self):
        return _CAPACITY

    def allocated(self):
        return _CAPACITY * (self._random.random() < self.pressure)


class SimulatedTwoWayGpu(_Scripted, SimulatedGpu):
    def upload(self, target, host):
        self.uploads += 1
        return super().upload(target, host)

    def download(self, host, source):
        self.downloads += 1
        self.log.append(("download", host.data_ptr()))
        self._issued += 1
        # The buffer's last user may still have to read it, so it is spoiled only if none does.
        if all(earlier.data_ptr() != host.data_ptr() for _, _, earlier in self._in_flight):
            ctypes.memset(host.data_ptr(), NAN_BYTE, host.nbytes)
        self._in_flight.append((self._issued, host.data_ptr(), _Unowned(source, host)))
        weakref.finalize(source.untyped_storage(), self._source_is_freed, self._issued).atexit = False
        return self._issued, host.data_ptr()

    def wait_for_all(self):
        self.wait((self._issued, None))

    def _source_is_freed(self, number):
        self._require_none_in_flight(lambda copy: copy[0] == number, "a download")

    def _free(self, memory):
        self._require_none_in_flight(lambda copy: copy[1] == memory.data_ptr(), "an upload")
        super()._free(memory)

    def _require_none_in_flight(self, is_affected, what):
        """It runs in finalizers, which cannot raise."""
        if any(map(is_affected, self._in_flight)):
            self.faults.append(f"VRAM was freed during {what}")
            self._in_flight = [copy for copy in self._in_flight if not is_affected(copy)]


class _Unowned:
    """A download's source, which the copy does not keep alive. Unpinning waits, so its target does stay."""

    def __init__(self, source, target):
        self._address, self.nbytes, self._target = source.data_ptr(), source.nbytes, target

    def data_ptr(self):
        return self._address


class SlowCudaGpu(_Scripted, host_memory._CudaGpu):
    def empty(self, nbytes):
        return super().empty(nbytes).fill_(NAN_BYTE)

    def upload(self, target, host):
        """Downloads come through here too."""
        self.downloads += host.is_cuda
        self.uploads += target.is_cuda
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(_DELAY_CYCLES)
        return super().upload(target, host)
