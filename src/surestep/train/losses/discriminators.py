"""Two discriminators: one for single frames, and one for whole clips."""

import math
from collections.abc import Collection
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SLOPE = 0.2
CLIP_BLOCKS = 3


def build_discriminators(layers: int, is_for_images: bool = False) -> nn.ModuleDict:
    """`layers` sizes only the frames' discriminator, as in EasyAnimate."""
    discriminators = nn.ModuleDict({"frames": FrameDiscriminator(layers)})
    if not is_for_images:
        discriminators["clips"] = ClipDiscriminator(CLIP_BLOCKS)
    for module in discriminators.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            nn.init.normal_(module.weight, 0.0, 0.02)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight, 1.0, 0.02)
    return discriminators


def match_stored_depth(discriminators: nn.ModuleDict, stored: Collection[str]) -> bool:
    """In checkpoints of 0.1.0, `disc_num_layers` sized the clips' one too. True if it was replaced."""
    blocks = sum(name.startswith("clips.") and name.endswith(".shortcut.weight") for name in stored)
    if blocks in (0, CLIP_BLOCKS):
        return False
    discriminators["clips"] = ClipDiscriminator(blocks).to(next(discriminators.parameters()))
    return True


def smallest_side(layers: int) -> int:
    """Below it, the frame discriminator has no patch left."""
    return 3 * 2**layers


class FrameDiscriminator(nn.Sequential):
    """PatchGAN. Its norms span all the frames that it is given, so it cannot be fed a few at a time."""

    def __init__(self, layers: int) -> None:
        widths = [64 * min(2**level, 8) for level in range(layers + 1)]
        super().__init__(nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(_SLOPE, inplace=True))
        for level, (in_channels, out_channels) in enumerate(pairwise(widths), 1):
            self.append(nn.Conv2d(in_channels, out_channels, 4, 2 if level < layers else 1, 1, bias=False))
            self.append(nn.BatchNorm2d(out_channels, track_running_stats=False))
            self.append(nn.LeakyReLU(_SLOPE, inplace=True))
        self.append(nn.Conv2d(widths[-1], 1, 4, 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2).flatten(0, 1))


class ClipDiscriminator(nn.Sequential):
    def __init__(self, layers: int) -> None:
        widths = [64, *(64 * 2**level for level in range(layers))]
        blocks = [_Block(*pair, shrinks=level < layers) for level, pair in enumerate(pairwise(widths), 1)]
        super().__init__(nn.Conv3d(3, widths[0], 3, 2, 1), *blocks, nn.Conv3d(widths[-1], 1, 3, 1, 1))


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, shrinks: bool) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, in_channels), nn.Conv3d(in_channels, out_channels, 3, 1, 1)
        self.norm2, self.conv2 = (
            nn.GroupNorm(32, out_channels),
            nn.Conv3d(out_channels, out_channels, 3, 1, 1),
        )
        self.shortcut = nn.Conv3d(in_channels, out_channels, 1)
        self.shrinks = shrinks

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.leaky_relu(self.norm1(x), _SLOPE))
        hidden = F.leaky_relu(self.norm2(hidden), _SLOPE)
        if self.shrinks:
            x, hidden = _blur_and_halve(x), _blur_and_halve(hidden)
        return (self.conv2(hidden) + self.shortcut(x)) / math.sqrt(2)


def _blur_and_halve(x: Tensor) -> Tensor:
    taps = x.new_tensor([0.25, 0.5, 0.25])
    kernel = torch.einsum("t,h,w->thw", taps, taps, taps).repeat(x.shape[1], 1, 1, 1, 1)
    return F.conv3d(x, kernel, stride=2, padding=1, groups=x.shape[1])
