"""Share out the samples of a model's call, such as the two halves of guidance."""

from typing import Any

import diffusers
import torch.distributed as dist
from diffusers.models.autoencoders.vae import Decoder
from torch import Tensor, nn

from surestep.parallel.gathering import gather
from surestep.utils.arguments import map_tensors, tensors_in
from surestep.utils.signatures import by_name

# Their samples do not affect each other. Each argument but `_COMMON` has a row for each, or one for all.
_MODELS = (
    diffusers.UNet2DModel,
    diffusers.UNet2DConditionModel,
    diffusers.UNetSpatioTemporalConditionModel,
    diffusers.SD3Transformer2DModel,
    diffusers.CogVideoXTransformer3DModel,
    Decoder,
)
_COMMON = ("image_rotary_emb",)


def can_share(model: Any) -> bool:
    return type(model) in _MODELS


def share(model: Any) -> None:
    """Hooks around a model cost it nothing of its fast path."""
    sharer = _Sharer()
    model.register_forward_pre_hook(sharer.take_share, with_kwargs=True)
    model.register_forward_hook(sharer.join)


class _Sharer:
    def __init__(self) -> None:
        self._shares: list[range] = []

    def take_share(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        named = by_name(model, args, kwargs)
        samples = len(next(tensor for tensor in tensors_in(named) if tensor.dim() > 3))
        count = min(samples, dist.get_world_size())
        self._shares = [
            range(samples * rank // count, samples * (rank + 1) // count) for rank in range(count)
        ]
        own = self._shares[dist.get_rank() % count]  # A process too many repeats another's share.

        def rows(tensor: Tensor) -> Tensor:
            return tensor[own.start : own.stop] if tensor.dim() and len(tensor) == samples else tensor

        return (), {
            name: value if name in _COMMON else map_tensors(rows, value) for name, value in named.items()
        }

    def join(self, model: nn.Module, args: Any, output: Any) -> Any:
        return map_tensors(lambda own: gather(own, [len(share) for share in self._shares]), output)
