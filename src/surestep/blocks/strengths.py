"""Where LoRAs and IP-Adapters keep their strengths."""

import sys

from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from torch import nn

from surestep.blocks import lora


def strength_attribute(module: nn.Module) -> str | None:
    if lora.is_lora(module):
        return "scaling"
    flux = sys.modules.get("diffusers.models.transformers.transformer_flux")  # Only FLUX's users import it.
    adapters = IPAdapterAttnProcessor2_0, getattr(flux, "FluxIPAdapterAttnProcessor", None)
    return "scale" if type(module) in adapters else None
