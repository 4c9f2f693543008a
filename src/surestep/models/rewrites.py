"""Rewrites of diffusers' blocks, one file for each family."""

from torch import nn

from surestep.blocks import layers, lora
from surestep.blocks.call import Rewrite
from surestep.blocks.unet import attention, resampling, resnet, transformer, up_blocks, video_transformer
from surestep.models import cogvideox, cogvideox_vae, flux, sd3, wan, wan_vae

CAUSAL = {**cogvideox_vae.REWRITES, **wan_vae.REWRITES}
DITS = {**cogvideox.REWRITES, **flux.REWRITES, **sd3.REWRITES, **wan.REWRITES}
HALVES: tuple = (*cogvideox_vae.HALVES, *wan_vae.HALVES)
CONVOLUTIONS = (*cogvideox_vae.CONVOLUTIONS, *wan_vae.CONVOLUTIONS)
_SELF_CONTAINED: dict[type, Rewrite] = {
    **attention.REWRITES,
    **resampling.REWRITES,
    **resnet.REWRITES,
    **transformer.REWRITES,
    **up_blocks.REWRITES,
    **video_transformer.REWRITES,
}
REWRITES: dict[type, Rewrite] = {**_SELF_CONTAINED, **CAUSAL, **DITS}


def is_block(module: nn.Module) -> bool:
    """Whether `module` is of a family that we rewrite. A subclass is, though it keeps its own forward."""
    return any(REWRITES[kind].applies(module) for kind in type(module).__mro__ if kind in REWRITES)


def is_self_contained(module: nn.Module) -> bool:
    """Whether it is a block that we may run within any model. Others may be handed caches to advance."""
    return is_block(module) and isinstance(module, tuple(_SELF_CONTAINED))


def rewrite_for(module: nn.Module, name: str) -> Rewrite | None:
    """The rewrite for the module that its model calls `name`."""
    kind = type(module)
    if layers.LONE_LAYERS.get(name) is kind:
        return layers.LONE_REWRITES[kind]
    if lora.is_lora(module):
        return lora.REWRITE
    # OneDiff's handles are subclasses of a VAE's halves.
    rewrite = REWRITES.get(next((half for half in HALVES if kind.forward is half.forward), kind))
    return rewrite if rewrite and rewrite.applies(module) else None
