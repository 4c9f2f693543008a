"""The two halves of Stable Diffusion's VAE. Each runs once for an image, so a graph pays only on request."""

from dataclasses import replace

from surestep.blocks.vae import decoders
from surestep.models.spec import Inputs
from surestep.models.unet import BLOCKS

ENCODER = replace(BLOCKS, role="vae", inputs=Inputs("sample"))
DECODER = replace(ENCODER, oom_rewrite=decoders.IN_BANDS, parallel="batch")
