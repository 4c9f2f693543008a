"""Where LoRAs and IP-Adapters keep their strengths."""

from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from torch import nn

from surestep.blocks import lora


def strength_attribute(module: nn.Module) -> str | None:
    if lora.is_lora(module):
        return "scaling"
    return "scale" if type(module) is IPAdapterAttnProcessor2_0 else None
