"""Work on an image a layer at a time, in bands of rows. Each band comes with the whole image's moments.

This is for GroupNorm, which needs all of a layer's output before any of the next layer's.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from surestep import ops
from surestep.ops import FeatureMap

HALF = Fraction(1, 2)


class Stage(NamedTuple):
    # It is given a band, and the rows of the image that this holds.
    work: Callable[[FeatureMap, slice], FeatureMap]
    channels: int
    # How many rows above and below its own an output row depends on. Bands begin at multiples of it.
    reach: int
    # How many times the input's height and width the output's are, rounded down.
    growth: Fraction | int = 1


def measure(stage: Stage, x: FeatureMap, elements: int) -> Tensor:
    """The moments of the stage's output, which is not kept."""
    return torch.cat([ops.take_moments(band) for _, band in _bands(stage, x, elements)], 1)


def apply(stage: Stage, x: FeatureMap, elements: int, overwrite: bool = True) -> FeatureMap:
    """The stage's output. With `overwrite`, it takes the place of an `x` of the same shape."""
    out, (_, height, width, channels) = x.values, x.values.shape
    is_new = not overwrite or (stage.channels, stage.growth) != (channels, 1)
    if is_new:
        release_cached_memory(out)
    moments, waiting = [], None
    for rows, band in _bands(stage, x, elements):
        # One band late, since the next one reads the edge of this one's input.
        if waiting is not None:
            out[:, waiting[0]] = waiting[1]
        elif is_new:  # A stage may change the number of frames.
            out = band.new_empty(
                (len(band), int(height * stage.growth), int(width * stage.growth), stage.channels)
            )
        waiting = rows, band
        moments.append(ops.take_moments(band))
    out[:, rows] = band
    return FeatureMap(out, torch.cat(moments, 1))


def release_cached_memory(like: Tensor) -> None:
    """Placed within a larger cached block, a lasting tensor would keep all of that from being freed."""
    if like.is_cuda:
        torch.cuda.empty_cache()


def _bands(stage: Stage, x: FeatureMap, elements: int) -> Iterator[tuple[slice, Tensor]]:
    """The output's rows, from bands of about `elements` elements."""
    samples, height, width, channels = x.values.shape
    reach, growth, unit = stage.reach, stage.growth, max(1, stage.reach)
    step = unit * max(1, elements // (unit * samples * width * max(channels, stage.channels * growth**2)))
    for top in range(0, height - height % growth.denominator, step):
        bottom = min(height, top + step)
        rows = slice(max(0, top - reach), min(height, bottom + reach))
        out = stage.work(FeatureMap(x.values[:, rows].contiguous(), x.moments), rows).values
        out = out[:, int((top - rows.start) * growth) : int((bottom - rows.start) * growth)].contiguous()
        yield slice(int(top * growth), int(bottom * growth)), out
