"""EasyAnimate's five Magvit configs at a tiny size, and what its own classes compute for them."""

import math
import zlib

import torch

TARGET = "easyanimate.vae.ldm.models.omnigen_casual3dcnn.AutoencoderKLMagvit_fromOmnigen"
NARROW = {"block_out_channels": [4, 8, 8, 8], "norm_num_groups": 2}
_SLICED = {"slice_compression_vae": True, "mini_batch_encoder": 8, "mini_batch_decoder": 2}
FORMS = {
    "mag": {},
    "mag_v2": {"spatial_group_norm": True, "mid_block_attention_type": "spatial", "latent_channels": 16},
    "slice": _SLICED,
    "slice_t_downsample_8": _SLICED
    | {"mini_batch_decoder": 1}
    | {f"{way.lower()}_block_types": [f"SpatialTemporal{way}Block3D"] * 4 for way in ("Down", "Up")},
}
# `fingerprint` of EasyAnimate's classes at commit c2a70d1. `test_easyanimate.py` computes them again.
RECORDED = {
    "mag": (-123.625718, -0.01053479313, -73.71722722),
    "mag_v2": (-124.6127327, -0.01365267799, -82.10163935),
    "slice": (-145.702723, -0.0009296703272, 424.4784134),
    "slice_t_downsample_8": (-141.1373037, -0.001693516351, 337.0854761),
}


def pattern(shape, name):
    """Like noise, but the same under every release of torch."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64)
    return (steps.square() * 0.618 + zlib.crc32(name.encode()) % 1000).sin().view(shape)


@torch.enable_grad()
def fingerprint(vae, encode, decode):
    """One projection of the reconstruction, one of the input's gradient, and one of the weights'."""
    for name, weight in vae.named_parameters():
        weight.data = pattern(weight.shape, name) / math.sqrt(weight[0].numel())
    x = pattern((1, 3, 33, 8, 16), "clip").requires_grad_()
    total = (decode(encode(x).chunk(2, 1)[0]) * pattern(x.shape, "output")).sum()
    total.backward()
    of_weights = sum(
        (weight.grad * pattern(weight.shape, f"{name}.grad")).sum() for name, weight in vae.named_parameters()
    )
    return total.item(), (x.grad * pattern(x.shape, "input")).sum().item(), of_weights.item()
