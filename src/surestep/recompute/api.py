"""`low_memory`."""

from typing import TypeVar

from surestep.runtime.support import require_support

Vae = TypeVar("Vae")


def low_memory(vae: Vae) -> Vae:
    """Make a VAE train in a fraction of the memory, in place, and return it.

    `encode`, `decode`, `encoder` and `decoder` give the outputs and gradients that they did before. It takes
    diffusers' `AutoencoderKL`, and the VAEs of CogVideoX, EasyAnimate, FLUX.2, Qwen-Image and Wan. `restore`
    undoes it.
    """
    require_support("low_memory")
    from surestep.recompute.patches import slice_methods

    slice_methods(vae)
    return vae
