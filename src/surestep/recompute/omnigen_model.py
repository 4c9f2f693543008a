"""The weights and config of those of EasyAnimate's VAEs that diffusers has no class for."""

from collections.abc import Sequence
from typing import Any

from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import nn

_EPS = 1e-6


class AutoencoderKLOmnigen(ModelMixin, ConfigMixin):
    """The names of its arguments and weights are EasyAnimate's. `omnigen.FAMILY` computes with it."""

    @register_to_config
    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        latent_channels: int = 4,
        block_out_channels: Sequence[int] = (128, 256, 512, 512),
        down_block_types: Sequence[str] = ("SpatialDownBlock3D", *["SpatialTemporalDownBlock3D"] * 3),
        up_block_types: Sequence[str] = ("SpatialUpBlock3D", *["SpatialTemporalUpBlock3D"] * 3),
        layers_per_block: int = 2,
        norm_num_groups: int = 32,
        spatial_group_norm: bool = False,
        use_gc_blocks: Sequence[bool] | None = None,
        mid_block_type: str = "MidBlock3D",
        mid_block_use_attention: bool = True,
        mid_block_attention_type: str = "3d",
        mid_block_num_attention_heads: int = 1,
        cache_mag_vae: bool = False,
        cache_compression_vae: bool = False,
        slice_compression_vae: bool = False,
        slice_mag_vae: bool = False,
        mini_batch_encoder: int = 9,
        mini_batch_decoder: int = 3,
    ) -> None:
        super().__init__()
        widths, groups = list(block_out_channels), norm_num_groups
        # For each block, whether its resampler changes the frame rate. The last block has none.
        self.halves_frames = _temporal(down_block_types, "Down", len(widths))[:-1]
        self.doubles_frames = _temporal(up_block_types, "Up", len(widths))[:-1]
        self.temporal_ratio = 2 ** sum(self.halves_frames)
        self._refuse_other_forms()

        def half(given: int, made: int, levels: list[int], layers: int) -> tuple[nn.ModuleDict, list[Any]]:
            blocks = [
                nn.ModuleDict({"convs": _resnets(before, width, layers, groups)})
                for before, width in zip([levels[0], *levels], levels, strict=False)
            ]
            middle = {"convs": _resnets(widths[-1], widths[-1], layers_per_block, groups)}
            if mid_block_use_attention:
                attentions = (_attention(widths[-1], groups) for _ in range(layers_per_block - 1))
                middle["attentions"] = nn.ModuleList(attentions)
            parts = {
                "conv_in": _conv(given, levels[0]),
                "mid_block": nn.ModuleDict(middle),
                "conv_norm_out": nn.GroupNorm(groups, levels[-1], _EPS),
                "conv_out": _conv(levels[-1], made),
            }
            return nn.ModuleDict(parts), blocks

        self.encoder, blocks = half(in_channels, 2 * latent_channels, widths, layers_per_block)
        for block, width, halves in zip(blocks, widths, self.halves_frames, strict=False):
            block["downsampler"] = nn.ModuleDict({"conv": nn.Conv3d(width, width, 3, (1 + halves, 2, 2))})
        self.encoder["down_blocks"] = nn.ModuleList(blocks)
        self.decoder, blocks = half(latent_channels, out_channels, widths[::-1], layers_per_block + 1)
        for block, width in zip(blocks[:-1], widths[::-1], strict=False):
            block["upsampler"] = nn.ModuleDict({"conv": _conv(width, width)})
        self.decoder["up_blocks"] = nn.ModuleList(blocks)
        self.quant_conv = nn.Conv3d(2 * latent_channels, 2 * latent_channels, 1)
        self.post_quant_conv = nn.Conv3d(latent_channels, latent_channels, 1)

    def _refuse_other_forms(self) -> None:
        """Their weights would load, and compute something else."""
        config = self.config
        attention = config.mid_block_attention_type if config.mid_block_use_attention else None
        heads, chunk = config.mid_block_num_attention_heads, config.mini_batch_encoder
        is_chunked = config.cache_mag_vae or config.slice_compression_vae
        # Only where nothing but the convolutions spans frames do cached chunks add up to one pass.
        is_causal = config.spatial_group_norm and attention != "3d"
        needs = {
            "cache_compression_vae: false": not config.cache_compression_vae,
            "slice_mag_vae: false": not config.slice_mag_vae,
            "no use_gc_blocks": not any(config.use_gc_blocks or ()),
            "mid_block_type: MidBlock3D": config.mid_block_type == "MidBlock3D",
            "mid_block_attention_type: 3d or spatial": attention in (None, "3d", "spatial"),
            "mid_block_num_attention_heads that divides the last width": (
                isinstance(heads, int) and heads > 0 and config.block_out_channels[-1] % heads == 0
            ),
            "cache_mag_vae only with spatial_group_norm and without 3d attention": (
                is_causal or not config.cache_mag_vae
            ),
            "as many temporal blocks in up_block_types as in down_block_types": (
                sum(self.halves_frames) == sum(self.doubles_frames)
            ),
            f"a mini_batch_encoder that is a multiple of {self.temporal_ratio}": (
                not is_chunked or (isinstance(chunk, int) and chunk > 0 and chunk % self.temporal_ratio == 0)
            ),
            "a mini_batch_decoder from 1 up": (
                isinstance(config.mini_batch_decoder, int) and config.mini_batch_decoder > 0
            ),
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(f"surestep needs {', and '.join(unmet)}")


def _temporal(block_types: Sequence[str], way: str, count: int) -> list[bool]:
    spatial, temporal = f"Spatial{way}Block3D", f"SpatialTemporal{way}Block3D"
    if len(block_types) != count or not set(block_types) <= {spatial, temporal}:
        raise ValueError(f"{way.lower()}_block_types must be {count} of {spatial} and {temporal}")
    return [block_type == temporal for block_type in block_types]


def _conv(in_channels: int, out_channels: int) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, 3, padding=(0, 1, 1))


def _resnets(in_channels: int, width: int, count: int, groups: int) -> nn.ModuleList:
    resnets = nn.ModuleList()
    for given in [in_channels, *[width] * (count - 1)]:
        parts = {"norm1": nn.GroupNorm(groups, given, _EPS), "conv1": _conv(given, width)}
        parts |= {"norm2": nn.GroupNorm(groups, width, _EPS), "conv2": _conv(width, width)}
        if given != width:
            parts["shortcut"] = nn.Conv3d(given, width, 1)
        resnets.append(nn.ModuleDict(parts))
    return resnets


def _attention(width: int, groups: int) -> nn.ModuleDict:
    projections = {name: nn.Linear(width, width) for name in ("to_q", "to_k", "to_v", "to_out")}
    return nn.ModuleDict({"group_norm": nn.GroupNorm(groups, width, _EPS), **projections})
