"""The processes that torchrun started to share a list of jobs, or one job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surestep.errors import SurestepError, one_line
from surestep.generation.loading import own_device

# A process may wait for another's long video. One that dies closes its connections, which ends the wait.
_PATIENCE = timedelta(days=1)
# NCCL may notice a death only by its silence.
_PATIENCE_ON_GPUS = timedelta(minutes=10)


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    count: int = 1
    store: Any = None
    # For waiting on each other. None is the default group.
    patient_group: Any = None

    def claim(self, jobs: int) -> Iterator[int]:
        """The numbers of this process's jobs. Whoever is free takes the next one."""
        if self.count == 1:
            yield from range(jobs)
            return
        while True:
            with needing_others():
                index = self.store.add("claimed", 1) - 1
            if index >= jobs:
                return
            yield index

    def add_up(self, counts: list[int]) -> list[int]:
        totals = torch.tensor(counts)
        if self.count > 1:
            with needing_others():
                dist.all_reduce(totals, group=self.patient_group)
        return totals.tolist()


@contextmanager
def joined(exchanges_tensors: bool = False) -> Iterator[ProcessGroup]:
    device = own_device()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(device)
        return
    store, rank, count = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the processes.
    store = dist.PrefixStore(f"surestep-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    place = {"store": store, "rank": rank, "world_size": count}
    uses_gpus = exchanges_tensors and device.type == "cuda"
    if uses_gpus:
        dist.init_process_group("cpu:gloo,cuda:nccl", **place, timeout=_PATIENCE_ON_GPUS)
    else:
        dist.init_process_group("gloo", **place, timeout=_PATIENCE)
    try:
        patient_group = dist.new_group(backend="gloo", timeout=_PATIENCE) if uses_gpus else None
        yield ProcessGroup(device, rank, count, store, patient_group)
    finally:
        dist.destroy_process_group()


@contextmanager
def needing_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo's errors have no class of their own.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise SurestepError(
            f"another process has died or is out of reach; run the command again. {one_line(error)}"
        ) from error
