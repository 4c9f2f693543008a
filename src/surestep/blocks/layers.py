"""Single layers on channels-last data. Each does a plain layer's work itself, and calls any other."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Rewrite
from surestep.ops import Picture


def linear(call: Call, layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias) if call.owns(layer, nn.Linear) else layer(x)


def linear_apart(call: Call, layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The product, and the bias that the caller still has to add."""
    return (F.linear(x, layer.weight), layer.bias) if call.owns(layer, nn.Linear) else (layer(x), None)


def pointwise(call: Call, layer: Any, x: Tensor) -> Tensor:
    """A linear layer or a 1×1 convolution, on a picture."""
    if is_pointwise(call, layer):
        return F.linear(x, layer.weight.flatten(1), layer.bias)
    return pointwise_apart(call, layer, x)[0]


def pointwise_apart(call: Call, layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The product, which is our own to overwrite, and the bias still to add."""
    if is_pointwise(call, layer):
        return F.linear(x, layer.weight.flatten(1)), layer.bias
    # Wrappers such as LoRA's are told apart by what they wrap.
    if any(isinstance(inner, nn.Conv2d) for inner in layer.modules()):
        return _call_on_picture(layer, x), None
    return layer(x.flatten(1, 2)).unflatten(1, x.shape[1:3]).clone(), None


def conv(
    call: Call, layer: Any, x: Tensor, residual: Tensor | None = None, extra_bias: Tensor | None = None
) -> Picture:
    """`layer(x) + extra_bias + residual`."""
    if not _is_plain_conv(call, layer):
        return ops.finish(_call_on_picture(layer, x), extra_bias, residual)
    return ops.conv(
        x, layer.weight, add_biases(layer.bias, extra_bias), layer.stride, layer.padding, residual
    )


def conv_apart(call: Call, layer: Any, x: Tensor) -> tuple[Picture, Tensor | None]:
    """The convolution, which is our own to overwrite, and the bias still to add."""
    if ops.bias_is_free(x) or not _is_plain_conv(call, layer):
        return conv(call, layer, x), None
    return ops.conv(x, layer.weight, None, layer.stride, layer.padding), layer.bias


def is_same_conv(call: Call, layer: Any) -> bool:
    """Whether `layer` is a plain 3×3 convolution that keeps the size."""
    shape = ((3, 3), (1, 1), (1, 1))
    return _is_plain_conv(call, layer) and (layer.kernel_size, layer.stride, layer.padding) == shape


def is_affine_group_norm(call: Call, norm: Any) -> bool:
    return call.owns(norm, nn.GroupNorm) and norm.weight is not None and norm.bias is not None


def group_norm(
    call: Call,
    norm: Any,
    x: Picture,
    activation: nn.Module | None = None,
    bias: Tensor | None = None,
    overwrite: bool = False,
    joined: Picture | None = None,
) -> Tensor:
    """`activation(norm(x + bias))`. Only a plain norm takes `joined`, as `ops.group_norm` does."""
    fused = False
    if is_affine_group_norm(call, norm):
        fused = activation is not None and call.owns(activation, nn.SiLU)
        out = ops.group_norm(
            x,
            norm.weight,
            norm.bias,
            norm.num_groups,
            norm.eps,
            bias=bias,
            silu=fused,
            overwrite=overwrite,
            joined=joined,
        )
    else:
        channels = x.values.shape[3]
        out = _call_on_picture(norm, x.values if bias is None else x.values + bias.view(-1, 1, 1, channels))
    return out if activation is None or fused else _call_on_picture(activation, out)


def layer_norm(
    call: Call,
    norm: Any,
    x: Tensor,
    update: Tensor | None = None,
    bias: Tensor | None = None,
    next_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `ops.layer_norm`."""
    if call.owns(norm, nn.LayerNorm) and norm.weight is not None and norm.bias is not None:
        return ops.layer_norm(x, norm.weight, norm.bias, norm.eps, update, bias, next_bias)
    total = ops.add_terms(x, update, bias)
    return ops.add_terms(total, None, next_bias), norm(total)


def add_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _is_plain_conv(call: Call, layer: Any) -> bool:
    if not call.owns(layer, nn.Conv2d):
        return False
    usual = (layer.padding_mode, layer.groups, layer.dilation) == ("zeros", 1, (1, 1))
    if not usual or isinstance(layer.padding, str):
        call.fallbacks[layer] = "has an unusual padding, grouping or dilation"
        return False
    return True


def is_pointwise(call: Call, layer: Any) -> bool:
    if call.owns(layer, nn.Linear):
        return True
    shape = ((1, 1), (1, 1), (0, 0))
    return _is_plain_conv(call, layer) and (layer.kernel_size, layer.stride, layer.padding) == shape


def _call_on_picture(layer: Any, x: Tensor) -> Tensor:
    out = layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    # Always a copy: a hook may have kept the output, and we may overwrite ours.
    return out.new_empty(out.shape).copy_(out)


def _lone_conv(call: Call, layer: nn.Conv2d, input: Tensor) -> Tensor:
    if input.dim() != 4 or not _is_plain_conv(call, layer):
        return type(layer).forward(layer, input)
    return call.hand_on(conv(call, layer, call.picture(input).values))


def _lone_group_norm(call: Call, norm: Any, input: Tensor) -> Tensor:
    if input.dim() != 4 or not is_affine_group_norm(call, norm):
        return type(norm).forward(norm, input)
    out = ops.group_norm(call.picture(input), norm.weight, norm.bias, norm.num_groups, norm.eps)
    return call.hand_on(Picture(out))


# For the layers that a model calls itself, so that data is channels-last from its first layer to its last.
LONE_LAYERS = {"conv_in": nn.Conv2d, "conv_norm_out": nn.GroupNorm}
LONE_REWRITES = {nn.Conv2d: Rewrite(_lone_conv), nn.GroupNorm: Rewrite(_lone_group_norm)}
