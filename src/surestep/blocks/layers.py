"""Single layers on channels-last data. Each does a plain layer's work itself, and calls any other."""

from typing import Any

from torch import Tensor, nn

from surestep import ops
from surestep.blocks import lora
from surestep.blocks.call import Call, Rewrite, Weights
from surestep.ops import FeatureMap
from surestep.ops.backend import is_tf32_in_fp16
from surestep.utils.reasons import Reason

# The size, padding, stride and dilation of each class of convolution in a resnet.
_RESNET_FILTERS: dict[type, Any] = {
    nn.Conv2d: ((3, 3), (1, 1), (1, 1), (1, 1)),
    nn.Conv3d: ((3, 1, 1), (1, 0, 0), (1, 1, 1), (1, 1, 1)),
}


def linear(call: Call, layer: Any, x: Tensor) -> Tensor:
    """`x` is tokens, or else it has two axes and a row for each sample."""
    if (found := lora.projection(call, layer)) is None:
        return layer(x)
    return found.add_terms(ops.linear(x, found.weight, found.bias, few_rows=len(x.shape) == 2), x)


def linear_apart(call: Call, layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The matmul, and the bias that the caller still has to add."""
    found = lora.projection(call, layer)
    return (found.add_terms(ops.linear(x, found.weight), x), found.bias) if found else (layer(x), None)


def pointwise(call: Call, layer: Any, x: Tensor) -> Tensor:
    """A linear layer or a 1×1 convolution, on an image."""
    weights = pointwise_weights(call, layer)
    return ops.linear(x, *weights) if weights else pointwise_apart(call, layer, x)[0]


def pointwise_apart(call: Call, layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The matmul, which is our own to overwrite, and the bias still to add."""
    if weights := pointwise_weights(call, layer):
        return ops.linear(x, weights[0]), weights[1]
    # Wrappers such as LoRA's are told apart by what they wrap.
    if any(isinstance(inner, nn.Conv2d) for inner in layer.modules()):
        return _call_on_image(call, layer, x), None
    return layer(x.flatten(1, 2)).unflatten(1, x.shape[1:3]).clone(), None


def pointwise_weights(call: Call, layer: Any) -> Weights | None:
    """The matrix and bias of a plain linear layer or 1×1 convolution."""
    if weights := conv_weights(call, layer, size=1):
        return weights[0].flatten(1), weights[1]
    return call.weights(layer, nn.Linear)


def conv(call: Call, layer: Any, x: Any, residual: Tensor | None = None) -> FeatureMap:
    """`layer(x) + residual`."""
    if type(x) is ops.Quantized:
        return ops.fp8_conv(x, _quantized_weight(call, layer), call.parameter(layer, "bias"), residual)
    if type(x) is ops.Gained:
        return ops.fp16_conv(x, *call.weight_and_bias(layer), residual)
    if weights := conv_weights(call, layer):
        return ops.conv(x, *weights, layer.stride, layer.padding, residual)
    return ops.finish(_call_on_image(call, layer, x), None, residual)


def conv_apart(call: Call, layer: Any, x: Any) -> tuple[FeatureMap, Tensor | None]:
    """The convolution, which is our own to overwrite, and the bias still to add."""
    if isinstance(x, Tensor) and not ops.bias_is_free(x) and (weights := conv_weights(call, layer)):
        return ops.conv(x, weights[0], None, layer.stride, layer.padding), weights[1]
    return conv(call, layer, x), None


def conv_over_frames(
    call: Call, layer: Any, x: Any, bias: Tensor | None, frames: int, *added: Tensor
) -> FeatureMap:
    """As `ops.conv_over_frames`, for a plain layer with a resnet's filter."""
    if type(x) is ops.Quantized:
        return ops.fp8_conv(x, _quantized_weight(call, layer), bias, *added, frames=frames)
    return ops.conv_over_frames(x, call.parameter(layer, "weight"), bias, frames, *added)


def has_resnet_filter(layer: Any) -> bool:
    if type(layer) not in _RESNET_FILTERS or (layer.groups, layer.padding_mode) != (1, "zeros"):
        return False
    return (layer.kernel_size, layer.padding, layer.stride, layer.dilation) == _RESNET_FILTERS[type(layer)]


def conv_input_format(call: Call, layer: Any) -> ops.Format | None:
    """The quantized format in which `conv` or `conv_over_frames` takes its `x`, if there is one."""
    if not has_resnet_filter(layer) or call.conv_format(layer) is not ops.FP8:
        return None
    return ops.FP8 if ops.has_fp8_convolutions(_quantized_weight(call, layer).values.device) else None


def _fp16_gains(call: Call, reader: Any, gamma: Tensor, beta: Tensor) -> Tensor | None:
    weights = is_tf32_in_fp16() and reader is not None and conv_weights(call, reader, size=3)
    return ops.fp16_gains(weights[0], gamma, beta) if weights else None


def _quantized_weight(call: Call, layer: Any) -> Any:
    return call.source.get(layer, "weight")


def conv_weights(call: Call, layer: Any, size: int | None = None) -> Weights | None:
    """Those of a plain convolution. With `size`, only of one that wide that keeps an image's size."""
    weights = call.weights(layer, nn.Conv2d)
    if weights is None:
        return None
    usual = (layer.padding_mode, layer.groups, layer.dilation) == ("zeros", 1, (1, 1))
    if not usual or isinstance(layer.padding, str):
        call.fallbacks[layer] = Reason("has an unusual padding, grouping or dilation")
        return None
    if size and (layer.kernel_size, layer.stride, layer.padding) != ((size, size), (1, 1), (size // 2,) * 2):
        return None
    return weights


def halves_images(call: Call, layer: Any) -> bool:
    """Whether it is a plain 3×3 convolution with a stride of 2, which leaves the padding to its caller."""
    is_plain = conv_weights(call, layer) is not None
    return is_plain and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (2, 2), (0, 0))


def affine_weights(call: Call, norm: Any, cls: type) -> tuple[Tensor, Tensor] | None:
    """Those of a plain norm that has both."""
    weights = call.weights(norm, cls)
    return (weights[0], weights[1]) if weights and weights[1] is not None else None


def group_norm(
    call: Call,
    norm: Any,
    x: FeatureMap,
    activation: nn.Module | None = None,
    bias: Tensor | None = None,
    time: Tensor | None = None,
    overwrite: bool = False,
    joined: FeatureMap | None = None,
    reader: nn.Module | None = None,
) -> Any:
    """`activation(norm(x + bias + time))`, in the form that suits the convolution that is its `reader`.

    Only a plain norm takes `joined`, as `ops.group_norm` does.
    """
    fused = False
    if weights := affine_weights(call, norm, nn.GroupNorm):
        fused = activation is not None and call.owns(activation, nn.SiLU)
        settings = (*weights, norm.num_groups, norm.eps)
        out_format = conv_input_format(call, reader) if fused else None
        gains = _fp16_gains(call, reader, *weights) if fused and not out_format else None
        out = ops.group_norm(
            x,
            *settings,
            bias=bias,
            time=time,
            silu=fused,
            overwrite=overwrite,
            joined=joined,
            out_format=out_format,
            gains=gains,
        )
        if gains is not None:
            return ops.Gained(out, gains)
    else:
        channels, bias = x.values.shape[3], ops.add_biases(bias, time)
        out = _call_on_image(
            call, norm, x.values if bias is None else x.values + bias.view(-1, 1, 1, channels)
        )
    return out if activation is None or fused else _call_on_image(call, activation, out)


def layer_norm(
    call: Call,
    norm: Any,
    x: Tensor,
    update: Tensor | None = None,
    bias: Tensor | None = None,
    next_bias: Tensor | None = None,
    *,
    out_format: ops.Format | None = None,
) -> tuple[Tensor, Tensor]:
    """As `ops.layer_norm`. Only a plain norm quantizes its result."""
    if weights := affine_weights(call, norm, nn.LayerNorm):
        return ops.layer_norm(x, *weights, norm.eps, update, bias, next_bias, out_format)
    total = ops.add_terms(x, update, bias)
    return ops.add_terms(total, None, next_bias), norm(total)


def _call_on_image(call: Call, layer: Any, x: Tensor) -> Tensor:
    given = x.permute(0, 3, 1, 2)
    if call.trusted:
        out = layer(given).permute(0, 2, 3, 1)
    else:
        with call.watched():
            out = layer(seen := given.contiguous()).permute(0, 2, 3, 1)
        if layer._forward_pre_hooks:
            call.write_back(x, seen)
    # Always a copy: a hook may have kept the output, and we may overwrite ours.
    return out.new_empty(out.shape).copy_(out)


def _lone_conv(call: Call, layer: nn.Conv2d, input: Tensor) -> Tensor:
    if input.dim() != 4 or not conv_weights(call, layer):
        return type(layer).forward(layer, input)
    return call.hand_on(conv(call, layer, call.feature_map(input).values))


def _lone_group_norm(call: Call, norm: nn.GroupNorm, input: Tensor) -> Tensor:
    if input.dim() != 4 or not affine_weights(call, norm, nn.GroupNorm):
        return type(norm).forward(norm, input)
    return call.hand_on(FeatureMap(group_norm(call, norm, call.feature_map(input))))


# For the layers that a model calls itself, so that data is channels-last from its first layer to its last.
LONE_LAYERS = {"conv_in": nn.Conv2d, "conv_norm_out": nn.GroupNorm}
LONE_REWRITES = {nn.Conv2d: Rewrite(_lone_conv), nn.GroupNorm: Rewrite(_lone_group_norm)}
