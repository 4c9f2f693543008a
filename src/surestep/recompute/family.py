"""What is known of one class of VAE, and the pieces that all classes are put together from."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.recompute.layer import Layer
from surestep.recompute.offload import make_room
from surestep.recompute.prologues import ClipNorm, Prologue


class Family(NamedTuple):
    # The whole clip at once, in diffusers' order of axes. `encode` gives means and log-variances.
    encode: Callable[[Any, Tensor], Tensor]
    decode: Callable[[Any, Tensor], Tensor]
    # What `low_memory` replaces, by dotted name. Each takes its module, then that method's own arguments.
    methods: Mapping[str, Callable[..., Any]]
    # Every class of module that a VAE of this family is made of.
    classes: frozenset[type]
    # Clips of 1 + a multiple of `frame_step` frames, and multiples of `size_step` a side, keep their shape.
    frame_step: Callable[[Any], int]
    size_step: Callable[[Any], int]
    last_weight: str
    # In front of its blocks' convolutions. If that depends on the config, the one that takes most memory.
    norm: type[Prologue]
    # The settings of tiny VAEs, on which the methods are compared with diffusers' own.
    examples: tuple[dict[str, Any], ...]
    # The trainer then gives `encode` and `decode` only clips of one frame.
    is_for_images: bool = False
    # Modules that are called as they are, so that anything may be done to them and to their layers.
    called: tuple[type, ...] = ()


def layer_of(conv: Any, prologue: Prologue | None = None, lead: Any = "nothing", **tensors: Tensor) -> Layer:
    """From a convolution over frames, or over each frame alone."""
    is_flat = isinstance(conv, nn.Conv2d)
    tensors |= {"weight": conv.weight[:, :, None] if is_flat else conv.weight, "bias": conv.bias}
    return Layer(prologue or Prologue(), tensors, (1, *conv.stride)[-3:], conv.padding[-2:], lead)


def clip_normed(layer: Layer, norm: Any) -> Layer:
    """With a GroupNorm over the whole clip, and SiLU, in front."""
    return replace(layer, prologue=ClipNorm(norm.num_groups, norm.eps)).given(
        gamma=norm.weight, beta=norm.bias
    )


def through(conv: nn.Module | None, x: Tensor) -> Tensor:
    return x if conv is None else conv(x)


def as_clip(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1)


def from_clip(clip: Tensor) -> Tensor:
    return clip.permute(0, 4, 1, 2, 3)


def double_frames(clip: Tensor, but_the_first: bool) -> Tensor:
    make_room(2 * clip.nbytes)
    frames = clip.unbind(1)
    return torch.stack([frames[at // 2] for at in range(but_the_first, 2 * len(frames))], 1)
