"""The processes that torchrun started to share a list of jobs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surestep.cli.loading import own_device
from surestep.errors import SurestepError

# A process may wait for another's long video. One that dies closes its connections, which ends the wait.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Crew:
    device: torch.device
    rank: int = 0
    count: int = 1
    store: Any = None

    def claim(self, jobs: int) -> Iterator[int]:
        """The numbers of this process's jobs. Whoever is free takes the next one."""
        if self.count == 1:
            yield from range(jobs)
            return
        while True:
            with _needing_others():
                index = self.store.add("claimed", 1) - 1
            if index >= jobs:
                return
            yield index

    def add_up(self, counts: list[int]) -> list[int]:
        totals = torch.tensor(counts)
        if self.count > 1:
            with _needing_others():
                dist.all_reduce(totals)
        return totals.tolist()


@contextmanager
def joined() -> Iterator[Crew]:
    device = own_device()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Crew(device)
        return
    store, rank, count = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the processes.
    store = dist.PrefixStore(f"surestep-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_PATIENCE)
    try:
        yield Crew(device, rank, count, store)
    finally:
        dist.destroy_process_group()


@contextmanager
def _needing_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SurestepError("another process has died; run the command again to finish") from error
