"""Clips with their channels last, and the convolution that reads earlier frames beside its input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, NotUnderstoodError
from surestep.ops.clips import Activation, Padding, Stride, pad_clip


class Prologue(NamedTuple):
    """What a convolution reads: `write` puts it, for some of the clips, where it is needed."""

    like: Tensor
    write: Callable[[slice, Tensor], Any]
    # If given, it is written in fp16, as `ops.fp16_conv` takes it.
    gains: Tensor | None = None


class PaddedConv(NamedTuple):
    """A 3×3×3 convolution of a whole clip. In two steps, so that the caller can free the clip in between."""

    weight: Tensor
    bias: Tensor
    padding: Padding
    stride: Stride = (1, 1, 1)

    def pad(self, clip: Tensor, activation: Activation | None = None) -> Tensor:
        return pad_clip(clip, self.padding, activation)

    def unbiased(self, padded: Tensor) -> Tensor:
        return self._convolve(padded)

    def __call__(self, padded: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._convolve(padded, self.bias, residual)

    def _convolve(self, padded: Tensor, *added: Tensor | None) -> Tensor:
        is_padded = bool(self.padding.margin)
        return ops.conv_over_clip(padded, self.weight, *added, stride=self.stride, is_padded=is_padded).values


def resnet(
    clip: Tensor, convs: Sequence[PaddedConv], activations: Sequence[Activation], shortcut: Tensor
) -> Tensor:
    """Two activations and convolutions, plus `shortcut`. The first bias is added by the second norm."""
    first, second = convs
    hidden = first.unbiased(first.pad(clip, activations[0]))
    hidden = second.pad(hidden, activations[1]._replace(bias=first.bias))
    return second(hidden, shortcut)


def as_clip(x: Tensor) -> Tensor:
    """From diffusers' [clips, channels, frames, height, width]."""
    return x.permute(0, 2, 3, 4, 1).contiguous()


def from_clip(clip: Tensor) -> Tensor:
    return clip.permute(0, 4, 1, 2, 3)


def unchanged(clip: Tensor) -> Prologue:
    return Prologue(clip, lambda clips, out: out.copy_(clip[clips]))


def with_room(prologue: Prologue, lead: int) -> Tensor:
    """The prologue's frames, after `lead` frames that the caller has to fill."""
    clips, frames, *rest = prologue.like.shape
    dtype = None if prologue.gains is None else torch.float16
    padded = prologue.like.new_empty((clips, lead + frames, *rest), dtype=dtype)
    for some in [slice(index, index + 1) for index in range(clips)] if lead else [slice(None)]:
        prologue.write(some, padded[some, lead:])
    return padded


def hand_on(call: Call, clip: Tensor) -> Tensor:
    return call.hand_on(ops.FeatureMap(clip))


def pointwise(call: Call, conv: Any, clip: Tensor) -> Tensor:
    weight, bias = call.weight_and_bias(conv)
    return ops.linear(clip, weight.flatten(1), bias)


def as_output(clip: Tensor, bias: Tensor) -> Tensor:
    """Contiguous in diffusers' order of axes, since chunks of so few channels are slow to join otherwise."""
    x = from_clip(clip)
    return torch.add(x, bias.view(-1, 1, 1, 1), out=x.new_empty(x.shape))


def halve(call: Call, conv: Any, clip: Tensor) -> Tensor:
    """A strided convolution of each frame, padded below and to the right."""
    padded = F.pad(clip.flatten(0, 1), (0, 0, 0, 1, 0, 1))
    return layers.conv(call, conv, padded).values.unflatten(0, clip.shape[:2])


def double(call: Call, conv: Any, clip: Tensor) -> Tensor:
    doubled = ops.upsample_conv(clip.flatten(0, 1), *call.weight_and_bias(conv))
    return doubled.values.unflatten(0, clip.shape[:2])


def require_doubling(call: Call, conv: Any) -> None:
    if not layers.conv_weights(call, conv, size=3):
        call.require_plain(conv)
        raise NotUnderstoodError("has an unusual convolution")


def require_halving(call: Call, conv: Any) -> None:
    if not layers.halves_images(call, conv):
        raise NotUnderstoodError("has an unusual convolution")


def require_classes(call: Call, *pairs: tuple[Any, Any]) -> None:
    """Each layer is plain, and of exactly its class or one of its classes."""
    for layer, classes in pairs:
        call.require_plain(layer)
        if type(layer) not in (classes if isinstance(classes, tuple) else (classes,)):
            raise NotUnderstoodError(f"has a {type(layer).__name__} among its layers")


def require_pointwise(call: Call, conv: Any) -> None:
    require_classes(call, (conv, nn.Conv3d))
    require_geometry(conv, (1, 1, 1), (0, 0, 0))


def require_geometry(
    conv: nn.Conv3d, size: tuple[int, ...], padding: Any, stride: Stride = (1, 1, 1), mode: str = "zeros"
) -> None:
    found = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups, conv.padding_mode
    if found != (size, padding, stride, (1, 1, 1), 1, mode) or conv.bias is None:
        raise NotUnderstoodError("has an unusual convolution")
