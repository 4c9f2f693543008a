"""Doubling and halving an image."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.downsampling import Downsample2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite, refuse_extras


def _upsample(
    call: Call, block: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    refuse_extras(args, kwargs)
    if not interpolates_and_convolves(block):
        raise NotUnderstoodError("is not an interpolation followed by a convolution")
    conv = block.conv if block.name == "conv" else block.Conv2d_0
    x = call.feature_map(hidden_states).values
    doubled = (2 * x.shape[1], 2 * x.shape[2])
    size = doubled if output_size is None else tuple(output_size)
    if size == doubled and (weights := layers.conv_weights(call, conv, size=3)):
        return call.hand_on(ops.upsample_conv(x, *weights))
    # PyTorch's channels-last interpolation stops at 2³¹ elements.
    too_large = len(x) * size[0] * size[1] * x.shape[3] >= 2**31
    enlarged = F.interpolate(hidden_states.contiguous() if too_large else hidden_states, size, mode="nearest")
    return call.hand_on(layers.conv(call, conv, call.feature_map(enlarged).values))


def interpolates_and_convolves(block: Any) -> bool:
    return block.norm is None and not block.use_conv_transpose and block.interpolate and block.use_conv


def _downsample(call: Call, block: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refuse_extras(args, kwargs)
    if block.norm is not None or not block.use_conv:
        raise NotUnderstoodError("is not a plain strided convolution")
    x = call.feature_map(hidden_states).values
    if block.padding == 0:
        x = F.pad(x, (0, 0, 0, 1, 0, 1))
    return call.hand_on(layers.conv(call, block.conv, x))


def _example(block: Any, **settings: Any) -> Example:
    settings |= {"channels": block.channels, "out_channels": block.out_channels, "use_conv": True}
    return Example(settings, {"hidden_states": Noise((2, block.channels, 5, 6))})


REWRITES = {
    Upsample2D: Rewrite(_upsample, _example),
    Downsample2D: Rewrite(_downsample, lambda block: _example(block, padding=block.padding)),
}
