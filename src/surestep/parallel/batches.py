"""Shard the samples of a model's call, such as the two halves of guidance."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from surestep.models import spec_for
from surestep.parallel.gathering import gather
from surestep.utils.arguments import map_tensors
from surestep.utils.signatures import by_name


def can_shard(model: Any) -> bool:
    """Not a subclass, whose samples may affect each other."""
    spec = spec_for(model)
    return spec.parallel == "batch" and type(model) is spec.cls


def shard(model: Any) -> None:
    """Hooks around a model cost it nothing of its fast path."""
    sharder = _Sharder()
    model.register_forward_pre_hook(sharder.take_shard, with_kwargs=True)
    model.register_forward_hook(sharder.join)


class _Sharder:
    def __init__(self) -> None:
        self._shards: list[range] = []

    def take_shard(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        named = by_name(model, args, kwargs)
        spec = spec_for(model)
        samples = len(named[spec.inputs.latents])
        count = min(samples, dist.get_world_size())
        self._shards = [
            range(samples * rank // count, samples * (rank + 1) // count) for rank in range(count)
        ]
        own = self._shards[dist.get_rank() % count]  # A process too many repeats another's shard.

        def rows(tensor: Tensor) -> Tensor:
            return tensor[own.start : own.stop] if tensor.dim() and len(tensor) == samples else tensor

        def frames(tensor: Tensor) -> Tensor:
            return tensor if len(tensor) == 1 else rows(tensor.unflatten(0, (samples, -1))).flatten(0, 1)

        def shard_of(name: str, value: Any) -> Any:
            if name in spec.inputs.shared:
                return value
            # Any other argument has a row for each sample, or one for all.
            return map_tensors(frames if name in spec.per_frame else rows, value)

        return (), {name: shard_of(name, value) for name, value in named.items()}

    def join(self, model: nn.Module, args: Any, output: Any) -> Any:
        lengths = [len(own_range) for own_range in self._shards]
        return map_tensors(lambda own: gather(own, lengths), output)
