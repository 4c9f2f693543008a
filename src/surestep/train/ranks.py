"""The process group of a training run, and its collectives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from surestep.errors import SurestepError
from surestep.train.config.settings import TrainerSettings
from surestep.utils.distributed import default_group, read_launch, select_device

Result = TypeVar("Result")
_BUCKET_ELEMENTS = 2**24
_MAX_GPUS = 1024


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any(self, *conditions: bool) -> list[bool]:
        """For each condition, whether it holds on any rank."""
        if self.world_size == 1:
            return list(conditions)
        return self.sum(torch.tensor(conditions, dtype=torch.int32, device=self.device)).bool().tolist()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, a bucket at a time, so that no second copy of them all is held."""
        if self.world_size == 1:
            return
        for bucket in _buckets(tensors):
            flat = self.sum(torch.cat([tensor.flatten() for tensor in bucket])) / self.world_size
            for tensor, piece in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(piece.view(tensor.shape))

    def run_on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Run `work` on rank 0, and broadcast its result or its error."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except SurestepError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], SurestepError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def process_group(trainer: TrainerSettings, log: Callable[[str], None]) -> Iterator[Ranks]:
    launch = read_launch()
    world_size, local_world_size = launch.world_size, launch.local_world_size or launch.world_size
    listed = _listed_gpus(trainer.devices if trainer.gpus is None else trainer.gpus)
    device = select_device(local_world_size, listed)
    if listed and (len(listed) != local_world_size or max(listed) >= torch.cuda.device_count()):
        log(
            f"gpus lists {len(listed)} GPUs and this machine has {torch.cuda.device_count()}. The launcher "
            f"decides how many processes train, and it started {local_world_size} here."
        )
    if trainer.num_nodes != world_size // local_world_size:
        log(f"num_nodes is {trainer.num_nodes}, but the launcher started {world_size // local_world_size}.")
    with default_group("nccl" if device.type == "cuda" else "gloo"):
        yield Ranks(device, launch.rank, world_size, local_world_size)


def _listed_gpus(gpus: Any) -> list[int]:
    """Lightning's forms: a count, a list, or a list within a string."""
    if gpus is None or str(gpus) in ("auto", "-1"):
        return []
    try:
        if isinstance(gpus, list):
            return [int(gpu) for gpu in gpus]
        if "," in str(gpus):
            return [int(gpu) for gpu in gpus.split(",") if gpu.strip()]
        if int(gpus) > _MAX_GPUS:
            raise SurestepError(f"gpus must be at most {_MAX_GPUS:,}, not {gpus}")
        return list(range(int(gpus)))
    except (TypeError, ValueError, OverflowError) as error:
        raise SurestepError(f'gpus must be a count or a list like "0,1", not {gpus}') from error


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    elements = 0
    for tensor in tensors:
        bucket.append(tensor)
        elements += tensor.numel()
        if elements >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
    if bucket:
        yield bucket
