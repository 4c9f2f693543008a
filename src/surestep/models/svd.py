"""Stable Video Diffusion's UNet and its VAE's decoder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diffusers.models.resnet import SpatioTemporalResBlock
from torch import nn

from surestep.blocks.vae import image_vaes
from surestep.models import autoencoder_kl, unet


def _inner_convolutions(model: Any) -> Iterator[nn.Module]:
    """The outermost level is the most sensitive. A still image's UNet has too few pixels for our tiles."""
    for level in (*model.down_blocks[1:], model.mid_block, *model.up_blocks[:-1]):
        for pair in level.modules():
            if type(pair) is SpatioTemporalResBlock:
                for block in (pair.spatial_res_block, pair.temporal_res_block):
                    yield from (layer for name, layer in block.named_children() if name in ("conv1", "conv2"))


UNET = replace(
    unet.CONDITIONAL,
    lora_scale_arg=None,
    graph_limit=8 * unet.GRAPH_POSITIONS,
    also_quantizes=_inner_convolutions,
)
DECODER = replace(autoencoder_kl.ENCODER, oom_rewrites={"forward": image_vaes.VIDEO_DECODER_IN_BANDS})
