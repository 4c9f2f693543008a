"""A GPU made of host memory. What is read before its copy has arrived, or after it was freed, is NaN."""

import ctypes
import weakref

import torch
from recorded_graphs import RecordedGraph

NAN_BYTE = 0xFF


class SimulatedGpu:
    device = torch.device("cpu")

    def __init__(self):
        self.size, self.can_pin, self.uploaded = 2**40, True, 0
        # In order: ("upload", address on the host), ("wait", the same), and whatever a test adds.
        self.log = []
        self.peak = self._cached = self._live = 0
        self._in_flight, self._issued = [], 0

    def empty(self, nbytes):
        memory = torch.full((nbytes,), NAN_BYTE, dtype=torch.uint8)
        self._live += nbytes
        self._check()
        # Another object over the same bytes, which stay readable once that is gone.
        handed_out = torch.from_numpy(array := memory.numpy())
        weakref.finalize(array, self._free, memory)
        return handed_out

    def pin(self, host, owner):
        assert host.data_ptr() % 4096 == 0 and host.nbytes % 4096 == 0
        return self.can_pin

    def upload(self, target, host):
        if (graph := RecordedGraph.being_captured) is None:
            return self._start_copy(target, host)
        event = [self._start_copy(target, host)]  # Each replay renews it.
        graph.record(lambda: event.__setitem__(0, self._start_copy(target, host)))
        graph.open_branches.append(event)
        return event

    def wait(self, event):
        graph = RecordedGraph.being_captured
        assert (graph is None) == (type(event) is tuple), "no event may cross the edge of a capture"
        if graph is not None:
            graph.record(lambda: self._finish_copies(event[0]))
            graph.open_branches = [later for later in graph.open_branches if later[0] > event[0]]
        self._finish_copies(event if graph is None else event[0])

    def _start_copy(self, target, host):
        """The copy is as late as it may be, and what it overwrites is gone at once."""
        assert torch.is_inference_mode_enabled() or not target.is_inference()
        self.log.append(("upload", host.data_ptr()))
        self.uploaded += host.nbytes
        self._issued += 1
        ctypes.memset(target.data_ptr(), NAN_BYTE, target.nbytes)
        self._in_flight.append((self._issued, target.data_ptr(), host.data))
        return self._issued, host.data_ptr()

    def _finish_copies(self, event):
        number, address = event
        self.log.append(("wait", address))
        while self._in_flight and self._in_flight[0][0] <= number:
            _, target, host = self._in_flight.pop(0)
            ctypes.memmove(target, host.data_ptr(), host.nbytes)

    def work(self, nbytes):
        """Activations of that size come and go. The allocator keeps their memory."""
        before, self._cached = self._cached, max(self._cached, nbytes)
        try:
            self._check()
        except torch.OutOfMemoryError:
            self._cached = before
            raise

    def capacity(self):
        return self.size

    def allocated(self):
        return self._live

    def reserved(self):
        return self._live + self._cached

    def empty_cache(self):
        self._cached = 0

    def _check(self):
        if self.reserved() > self.size:
            raise torch.OutOfMemoryError("the simulated GPU is full")
        self.peak = max(self.peak, self.reserved())

    def _free(self, memory):
        self._live -= memory.nbytes
        start = memory.data_ptr()
        self._in_flight = [copy for copy in self._in_flight if not 0 <= copy[1] - start < memory.nbytes]
        ctypes.memset(start, NAN_BYTE, memory.nbytes)
        _freed.append(memory)
        del _freed[:-1000]


# Kept, so that a stale address still leads to NaN.
_freed = []
