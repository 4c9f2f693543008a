"""SDXL's ControlNet Union: a ControlNet that fuses several kinds of condition before its first block."""

from dataclasses import replace

from surestep.models import unet

CONTROLNET = replace(
    unet.CONTROLNET,
    # With several conditions, `conditioning_scale` weighs the inputs and not the outputs.
    inputs=unet.CONTROLNET.inputs._replace(strength=""),
    # Its forward applies no scale to LoRAs.
    lora_scale_arg=None,
)
