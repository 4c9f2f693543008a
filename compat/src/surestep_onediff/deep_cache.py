"""What DeepCache's arguments mean for surestep's step cache."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import surestep
from surestep.runtime.support import why_unsupported

_POWER_STEP = 0.02


def caching(unet: Any, is_full: Callable[[int], bool], depth: int) -> AbstractContextManager[None]:
    """`is_full` picks the full steps. The cache needs `accelerate`, so this calls it if need be."""
    if why_unsupported():
        surestep.accelerate(unet)  # For its warning.
        return nullcontext()
    from surestep.runtime.attachment import engine_of
    from surestep.runtime.step_cache.schedule import Plan, planned

    if engine_of(unet) is None:
        surestep.accelerate(unet)
    return planned(Plan(is_full, depth))


def uniform_steps(interval: int) -> Callable[[int], bool]:
    if interval < 1:
        raise ValueError(f"cache_interval must be at least 1, not {interval}")
    return lambda step: step % interval == 0


def dense_steps(steps: int, interval: int, center: int | None, power: float | None) -> set[int]:
    """As many full steps as `uniform_steps` has, evenly spaced in a root of their distance from `center`.

    The power is lowered until no two of them fall on the same step.
    """
    if center is None or power is None or not 0 <= center <= steps:
        raise ValueError(f"uniform=False needs pow, and a center from 0 to {steps}")
    count = math.ceil(steps / interval)
    while power > 1:
        first, last = -(center ** (1 / power)), (steps - center) ** (1 / power)
        roots = (first + (last - first) * index / count for index in range(1, count))
        chosen = {0, *(center + int(math.copysign(abs(root) ** power, root)) for root in roots)}
        if len(chosen - {steps}) == count:
            return chosen
        power -= _POWER_STEP
    raise ValueError(
        f"no pow above 1 places {count} full steps around step {center}: raise pow or cache_interval"
    )


def depth_of(unet: Any, level: int, layer: int) -> int:
    """A level's downsampler counts as its last layer."""
    layers = [len(block.resnets) + (block.downsamplers is not None) for block in unet.down_blocks]
    if not (0 <= level < len(layers) and 0 <= layer < layers[level]):
        raise ValueError(f"the UNet has no block {layer} in level {level}; its levels have {layers} blocks")
    return sum(layers[:level]) + layer + 1
