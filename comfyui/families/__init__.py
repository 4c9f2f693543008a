"""One file for each family: how diffusers' VAE is built from ComfyUI's, and made to agree with it."""

from torch import nn

from .base import Family, UnsupportedError
from .hunyuan_video15 import HunyuanVideo15
from .image import Flux2, StableDiffusion, StableVideo
from .ltx2 import Ltx2
from .wan import Wan21, Wan22

# Each comes before those whose marker it has too.
_FAMILIES = (StableVideo, Flux2, StableDiffusion, Wan22, Wan21, Ltx2, HunyuanVideo15)

__all__ = ["Family", "UnsupportedError", "family_of"]


def family_of(core: nn.Module) -> type[Family]:
    weights = core.state_dict()
    for family in _FAMILIES:
        name, axes = family.marker
        if name in weights and weights[name].dim() == axes:
            return family
    raise UnsupportedError(f"surestep does not know the architecture of this {type(core).__name__}")
