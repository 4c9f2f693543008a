"""Which of diffusers' attention back ends a layer uses, and whether its tokens are sharded."""

from typing import Any

import torch
import torch.distributed as dist
from diffusers.models import attention_dispatch
from torch import Tensor


def active_backend() -> Any:
    """diffusers' choice for the whole process."""
    return attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]


def is_native(attn: Any) -> bool:
    """Whether it is PyTorch's, within one process. Only then may a rewrite choose the kernel."""
    processor = attn.processor
    return (
        processor._parallel_config is None and (processor._attention_backend or active_backend()) == "native"
    )


def takes_uneven_shards(attn: Any) -> bool:
    """Whether each process may bring any number of tokens."""
    return getattr(_context_of(attn), "ulysses_anything", False)


def whole_mask(attn: Any, mask: Tensor) -> Tensor:
    """Joins the processes' masks of their own keys.

    diffusers would pad each to the longest, which shifts those that follow a shorter one.
    """
    group = _context_of(attn)._ulysses_mesh.get_group()
    masks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(masks, mask.cpu(), group)
    return torch.cat(masks, -1).to(mask.device)


def _context_of(attn: Any) -> Any:
    return getattr(attn.processor._parallel_config, "context_parallel_config", None)
