"""Resampling that trades a clip's pixels for channels.

Patches are [clips, frames, height, width], and then a patch's [frames, height, width, channels]. They are
views, so that one pass can both rearrange and add.
"""

import math
from collections.abc import Sequence

from torch import Tensor


def split(clip: Tensor, size: Sequence[int]) -> Tensor:
    for axis in (3, 2, 1):
        clip = clip.unflatten(axis, (clip.shape[axis] // size[axis - 1], size[axis - 1]))
    return clip.permute(0, 1, 3, 5, 2, 4, 6, 7)


def join(patches: Tensor) -> Tensor:
    """Back to a clip, which is a copy."""
    return patches.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)


def group_means(patches: Tensor, group: int) -> Tensor:
    """A new clip with the mean of every `group` numbers of each patch, whose axes may be in any order."""
    for axis in (7, 6, 5, 4):
        share, left = divmod(group, math.prod(patches.shape[axis + 1 :]))
        if not left and patches.shape[axis] % share == 0:  # Groups follow the axes, which saves a copy.
            return patches.unflatten(axis, (-1, share)).mean(tuple(range(axis + 1, 9))).flatten(4)
    return patches.flatten(4).unflatten(4, (-1, group)).mean(5)
