"""Rewrites of diffusers' blocks, one file for each family."""

from torch import nn

from surestep.blocks import (
    attention,
    layers,
    lora,
    resampling,
    resnet,
    transformer,
    up_blocks,
    video_transformer,
)
from surestep.blocks.call import Rewrite

REWRITES: dict[type, Rewrite] = {
    **attention.REWRITES,
    **resampling.REWRITES,
    **resnet.REWRITES,
    **transformer.REWRITES,
    **up_blocks.REWRITES,
    **video_transformer.REWRITES,
}


def is_block(module: nn.Module) -> bool:
    """Whether `module` is of a family that we rewrite. A subclass is, though it keeps its own forward."""
    return any(isinstance(module, kind) and rewrite.applies(module) for kind, rewrite in REWRITES.items())


def rewrite_for(module: nn.Module, name: str) -> Rewrite | None:
    """The rewrite for the module that its model calls `name`."""
    kind = type(module)
    if layers.LONE_LAYERS.get(name) is kind:
        return layers.LONE_REWRITES[kind]
    if lora.is_lora(module):
        return lora.REWRITE
    rewrite = REWRITES.get(kind)
    return rewrite if rewrite and rewrite.applies(module) else None
