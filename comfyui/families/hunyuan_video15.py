"""HunyuanVideo 1.5's VAE. A frame attends to all others in ComfyUI's, and to earlier ones in diffusers'."""

from typing import Any

from torch import Tensor, nn

from .base import Family, Footprint, Weights, count, renamed, widths

_NAMES = (
    (r"\.(down|up)\.(\d+)\.block\.", r".\1_blocks.\2.resnets."),
    (r"\.(down|up)\.(\d+)\.\1sample\.", r".\1_blocks.\2.\1samplers.0."),
    (r"mid\.block_1", "mid_block.resnets.0"),
    (r"mid\.block_2", "mid_block.resnets.1"),
    (r"mid\.attn_1\.([qkv])\.", r"mid.attn_1.to_\1."),
    (r"mid\.attn_1", "mid_block.attentions.0.2"),
    (r"nin_shortcut", "conv_shortcut"),
)


class HunyuanVideo15(Family):
    title = "HunyuanVideo 1.5"
    marker = "decoder.mid.attn_1.norm.gamma", 4
    encoding = decoding = Footprint(900, 250, 645)
    compression = (4, 16)

    def __init__(self, core: Any, weights: Weights) -> None:
        from diffusers import AutoencoderKLHunyuanVideo15

        super().__init__(core, weights)
        self.vae = AutoencoderKLHunyuanVideo15(
            latent_channels=weights["decoder.conv_in.conv.weight"].shape[1],
            block_out_channels=widths(weights, "encoder.down_blocks", "resnets.0.conv2.conv.bias"),
            layers_per_block=count(weights, "encoder.down_blocks.0.resnets"),
        )
        # The frames are stacked into one tall frame around the attention. PyTorch's own layers do that,
        # since surestep works in bands only where it knows every layer.
        for half in (self.vae.encoder, self.vae.decoder):
            attentions = half.mid_block.attentions
            stack, unstack = ([nn.Flatten(2, 3), nn.Unflatten(2, (1, -1))] for _ in range(2))
            attentions[0] = nn.Sequential(*stack, attentions[0], *unstack)

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        """ComfyUI's middle blocks have a projection of a time embedding, which is never used."""
        return renamed({name: each for name, each in weights.items() if ".temb_proj." not in name}, _NAMES)

    def encode(self, x: Tensor) -> Tensor:
        """Frames that do not fill a latent are dropped."""
        in_time, in_space = self.compression
        _set_height(self.vae.encoder, x.shape[3] // in_space)
        return self.vae.encode(x[:, :, : 1 + (x.shape[2] - 1) // in_time * in_time]).latent_dist.mode()

    def decode(self, z: Tensor) -> Tensor:
        _set_height(self.vae.decoder, z.shape[3])
        return self.vae.decode(z).sample


def _set_height(half: Any, height: int) -> None:
    unstack = half.mid_block.attentions[0][-1]
    if unstack.unflattened_size != (-1, height):  # Any new value has surestep scan the model again.
        unstack.unflattened_size = (-1, height)
