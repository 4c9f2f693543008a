"""Work on an image a band of rows at a time. Each band comes with the moments of the whole image."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from surestep import ops
from surestep.ops import FeatureMap


class Stage(NamedTuple):
    work: Callable[[FeatureMap], FeatureMap]
    channels: int
    # How many rows above and below its own an output row depends on.
    reach: int
    # How many times the input's height and width the output's are.
    growth: int = 1


def measure(stage: Stage, x: FeatureMap, elements: int) -> Tensor:
    """The moments of the stage's output, which is not kept."""
    return torch.cat([ops.take_moments(band) for _, band in _bands(stage, x, elements)], 1)


def apply(stage: Stage, x: FeatureMap, elements: int) -> FeatureMap:
    """The stage's output. It overwrites `x` if it has the same shape."""
    out = x.values
    samples, height, width, _ = out.shape
    shape = (samples, height * stage.growth, width * stage.growth, stage.channels)
    if shape != out.shape:
        if out.is_cuda:  # Placed within a larger cached block, it would keep all of that from being freed.
            torch.cuda.empty_cache()
        out = out.new_empty(shape)
    moments, waiting = [], None
    for rows, band in _bands(stage, x, elements):
        # One band late, since the next one reads the edge of this one's input.
        if waiting is not None:
            out[:, waiting[0]] = waiting[1]
        waiting = rows, band
        moments.append(ops.take_moments(band))
    out[:, rows] = band
    return FeatureMap(out, torch.cat(moments, 1))


def _bands(stage: Stage, x: FeatureMap, elements: int) -> Iterator[tuple[slice, Tensor]]:
    """The output's rows, from bands of about `elements` elements."""
    samples, height, width, channels = x.values.shape
    reach, growth = stage.reach, stage.growth
    step = max(1, reach, elements // (samples * width * max(channels, stage.channels * growth**2)))
    for top in range(0, height, step):
        first, bottom = max(0, top - reach), min(height, top + step)
        out = stage.work(FeatureMap(x.values[:, first : bottom + reach].contiguous(), x.moments)).values
        out = out[:, (top - first) * growth : (bottom - first) * growth].contiguous()
        yield slice(top * growth, bottom * growth), out
