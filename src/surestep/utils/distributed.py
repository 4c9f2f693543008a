"""Set up the GPU and the process group of a process that a launcher such as torchrun has started."""

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from surestep.errors import SurestepError, one_line


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int | None  # Not every launcher sets it.


def read_launch() -> Launch:
    """Without a launcher, this is rank 0 of 1."""
    local_world_size = os.environ.get("LOCAL_WORLD_SIZE")
    return Launch(
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_world_size=int(local_world_size) if local_world_size else None,
    )


def select_device(local_world_size: int | None = None, preferred: Sequence[int] = ()) -> torch.device:
    """Make the GPU of this local rank the current one, or return the CPU if there is no GPU.

    The local rank indexes `preferred` if enough of those GPUs exist for every process.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        return torch.device("cpu")
    launch = read_launch()
    processes = local_world_size or launch.local_world_size or 1
    if processes > gpus:
        raise SurestepError(
            f"{processes} processes, but {gpus} visible GPU{'s' * (gpus > 1)}; use --nproc_per_node={gpus}"
        )
    visible = [gpu for gpu in preferred if 0 <= gpu < gpus]
    index = visible[launch.local_rank] if len(visible) >= processes else launch.local_rank
    torch.cuda.set_device(device := torch.device("cuda", index))
    return device


@contextmanager
def default_group(backend: str, timeout: timedelta | None = None) -> Iterator[Any]:
    """Initialize the default process group and yield its store. A single process gets neither."""
    if read_launch().world_size == 1:
        yield None
        return
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the processes.
    store = dist.PrefixStore(f"surestep-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    try:
        yield store
    finally:
        dist.destroy_process_group()


@contextmanager
def explain_failed_collectives() -> Iterator[None]:
    """Turn a failure to reach another process into a `SurestepError`."""
    try:
        yield
    except RuntimeError as error:
        if not _is_distributed(error):
            raise
        raise SurestepError(
            f"another process has died or is unreachable; run the command again. {one_line(error)}"
        ) from error


def _is_distributed(error: RuntimeError) -> bool:
    """gloo raises a plain `RuntimeError`, so only its traceback identifies it."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, dist.DistError) or any(name.startswith("torch.distributed.") for name in modules)
