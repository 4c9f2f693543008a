"""The two halves of Stable Diffusion's VAE. Each runs once for an image, so a graph pays only on request."""

from dataclasses import replace

from surestep.blocks.vae import image_vaes
from surestep.models.spec import Inputs
from surestep.models.unet import BLOCKS

ENCODER = replace(
    BLOCKS, role="vae", inputs=Inputs("sample"), oom_rewrites={"forward": image_vaes.ENCODER_IN_BANDS}
)
DECODER = replace(ENCODER, oom_rewrites={"forward": image_vaes.DECODER_IN_BANDS}, parallel="batch")
