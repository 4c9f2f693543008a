"""The projections of an attention layer that one matmul can serve."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import nn

from surestep.blocks.lora import base_of

# The layers that leave their work to a processor.
ATTENTION: Any = Attention | AttentionModuleMixin


def joint_layers(attn: Any, is_added: bool, is_fused: bool = False) -> list[nn.Module]:
    """The projections that read the same input. A cross-attention's queries do not."""
    letters = "kv" if getattr(attn, "is_cross_attention", False) else "qkv"
    if is_fused:
        names = [f"to_added_{letters}" if is_added else f"to_{letters}"]
    else:
        names = [f"add_{letter}_proj" if is_added else f"to_{letter}" for letter in letters]
    return [getattr(attn, name, None) for name in names]  # type: ignore[misc]


def groups_in(block: nn.Module) -> Iterator[list[Any]]:
    """For `Rewrite.packs`: those of every attention layer within the block."""
    for attn in block.modules():
        if isinstance(attn, ATTENTION):
            for is_added in (False, True):
                group = list(map(base_of, joint_layers(attn, is_added)))
                if all(type(layer) is nn.Linear for layer in group):
                    yield group
