"""`low_memory`."""

from typing import TypeVar

from surestep.runtime.support import require_support

Vae = TypeVar("Vae")


def low_memory(vae: Vae, *, vram: str | int = "auto") -> Vae:
    """Make a VAE train in a fraction of the memory, in place, and return it.

    `encode`, `decode`, `encoder` and `decoder` give the outputs and gradients that they did before. It takes
    diffusers' `AutoencoderKL`, and the VAEs of CogVideoX, EasyAnimate, FLUX.2, Qwen-Image and Wan. `restore`
    undoes it.

    Activations that would not fit the GPU wait in host memory for the backward pass. `vram`, such as "16GiB",
    lowers that limit, which leaves the rest of the GPU to your loss.
    """
    require_support("low_memory")
    from surestep.recompute.patches import slice_methods
    from surestep.runtime.budget import parse_budget

    slice_methods(vae, parse_budget(vram))
    return vae
