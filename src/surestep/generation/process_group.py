"""The processes that torchrun started to run a job list, or to shard one job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surestep.utils.distributed import default_group, explain_failed_collectives, read_launch

# A process may wait for another's long video. One that dies closes its connections, which ends the wait.
_GLOO_TIMEOUT = timedelta(days=1)
# NCCL may notice a dead process only by timing out.
_NCCL_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    world_size: int
    store: Any
    # For long waits. None is the default group.
    gloo_group: Any

    def claim(self, jobs: int) -> Iterator[int]:
        """The indices of this process's jobs. Whichever process is free takes the next one."""
        if self.world_size == 1:
            yield from range(jobs)
            return
        while True:
            with explain_failed_collectives():
                index = self.store.add("claimed", 1) - 1
            if index >= jobs:
                return
            yield index

    def gather(self, value: Any) -> list[Any]:
        """Every process's value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with explain_failed_collectives():
                dist.all_gather_object(values, value, group=self.gloo_group)
        return values

    def barrier(self) -> None:
        self.gather(None)  # `dist.barrier` may pick NCCL, with its short timeout.


@contextmanager
def joined(device: torch.device, exchanges_tensors: bool = False) -> Iterator[ProcessGroup]:
    launch = read_launch()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    uses_nccl = exchanges_tensors and device.type == "cuda" and launch.world_size > 1
    backend, timeout = ("cpu:gloo,cuda:nccl", _NCCL_TIMEOUT) if uses_nccl else ("gloo", _GLOO_TIMEOUT)
    with default_group(backend, timeout) as store:
        gloo_group = dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT) if uses_nccl else None
        rank = launch.rank if launch.world_size > 1 else 0
        yield ProcessGroup(rank, launch.world_size, store, gloo_group)
