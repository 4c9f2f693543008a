"""A UNet's up-blocks, without copying each skip connection next to its input."""

from typing import Any

from diffusers.models.unets.unet_2d_blocks import AttnUpBlock2D, CrossAttnUpBlock2D, UpBlock2D
from diffusers.models.unets.unet_3d_blocks import CrossAttnUpBlockSpatioTemporal, UpBlockSpatioTemporal
from torch import Tensor

from surestep.blocks.call import Call, Example, Noise, Rewrite
from surestep.blocks.unet import resnet
from surestep.utils.signatures import by_name

_VIDEO = (UpBlockSpatioTemporal, CrossAttnUpBlockSpatioTemporal)
_WITH_ATTENTION = (CrossAttnUpBlock2D, CrossAttnUpBlockSpatioTemporal)
_FOR_ATTENTION = {
    "encoder_hidden_states",
    "cross_attention_kwargs",
    "attention_mask",
    "encoder_attention_mask",
    "image_only_indicator",
}
_KNOWN = _FOR_ATTENTION | {"hidden_states", "res_hidden_states_tuple", "temb", "upsample_size"}


def _up_block(call: Call, block: Any, *args: Any, **kwargs: Any) -> Tensor:
    named = by_name(block, args, kwargs)
    temb = named.get("temb")
    has_freeu = getattr(block, "b1", None)
    if (
        has_freeu
        or named.keys() - _KNOWN
        or getattr(block, "upsample_type", "conv") == "resnet"
        or not all(resnet.joins(call, inner, temb) for inner in block.resnets)
    ):
        # No fallback to report: the blocks within are still rewritten, and answer for themselves.
        return type(block).forward(block, *args, **kwargs)
    x, skips = named["hidden_states"], list(named["res_hidden_states_tuple"])
    for_attention = {name: value for name, value in named.items() if name in _FOR_ATTENTION}
    has_self_attention = type(block) is AttnUpBlock2D
    for index, inner in enumerate(block.resnets):
        x = resnet.run_joined(call, inner, x, skips.pop(), temb, named.get("image_only_indicator"))
        if type(block) in _WITH_ATTENTION:
            x = block.attentions[index](x, **for_attention, return_dict=False)[0]
        elif has_self_attention:
            x = block.attentions[index](x)
    for upsampler in block.upsamplers or ():
        x = upsampler(x) if has_self_attention else upsampler(x, named.get("upsample_size"))
    return x


def _example(block: Any) -> Example:
    # With few channels and no transformer layers: the blocks within have examples of their own.
    settings: dict[str, Any] = {"in_channels": 64, "prev_output_channel": 128, "out_channels": 32}
    settings |= {"temb_channels": 16, "num_layers": 2, "add_upsample": False}
    inputs: dict[str, Any] = {
        "hidden_states": Noise((2, 128, 5, 6)),
        "res_hidden_states_tuple": (Noise((2, 64, 5, 6)), Noise((2, 32, 5, 6))),
        "temb": Noise((2, 16)),
    }
    if type(block) in _WITH_ATTENTION:
        settings["transformer_layers_per_block"] = 0
        inputs["encoder_hidden_states"] = Noise((2, 1, 32))
    if type(block) is AttnUpBlock2D:
        del settings["add_upsample"]
        settings |= {"upsample_type": None, "attention_head_dim": 32}
    if type(block) in _VIDEO:
        inputs["image_only_indicator"] = [[0, 0]]
    return Example(settings, inputs)


REWRITES = dict.fromkeys(
    (UpBlock2D, AttnUpBlock2D, CrossAttnUpBlock2D, *_VIDEO), Rewrite(_up_block, _example, calls_blocks=True)
)
