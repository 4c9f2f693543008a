"""Caches of two frames that lie in one buffer, so that a convolution's input grows in place after its cache.

The caches lie in reverse order of use, with a gap after the first. Its new frames fill the gap, and the last
two of them are its next cache. That moves the gap behind the second cache, and so on around the ring. Only a
cache that reaches the buffer's end is copied.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.blocks.vae.clips import from_clip

# The most frames that a convolution may take at once. A ring has twice as many to spare.
STEP = 2
# Fewer would save too little for the spare frames.
_MIN_CACHES = 3
_TICKET = "_surestep_ticket"


@dataclass
class _Ring:
    frames: Tensor
    caches: int
    turn: int = 0
    step: int | None = None

    def cache_at(self, start: int, turn: int) -> Tensor:
        """A plain tensor, so that diffusers' code can read it too."""
        cache = from_clip(self.frames[None, start : start + 2])
        setattr(cache, _TICKET, _Ticket(self, start, turn))
        return cache


class _Ticket(NamedTuple):
    ring: _Ring
    start: int
    turn: int


def gather(places: list[Any]) -> bool:
    """Move caches of one shape into a ring, unless that is done. Returns whether there is a ring.

    `places` are in order of use. A cache is overwritten soon after `extend` has replaced it.
    """
    if any(hasattr(cache, _TICKET) for cache in places):
        return True
    alike = defaultdict(list)
    for index, cache in enumerate(places):
        # With more clips, a run of frames would not be contiguous.
        if isinstance(cache, Tensor) and len(cache) == 1:
            alike[(*cache.shape[3:], cache.shape[1]), cache.dtype, cache.device].append(index)
    groups = {kind: indices for kind, indices in alike.items() if len(indices) >= _MIN_CACHES}
    for (shape, dtype, device), indices in groups.items():
        ring = _Ring(
            torch.empty((2 * (len(indices) + STEP), *shape), dtype=dtype, device=device), len(indices)
        )
        for turn, index in enumerate(indices):
            cache, missing = ring.cache_at(2 * (len(indices) - 1 - turn), turn), 2 - places[index].shape[2]
            cache[:, :, :missing] = 0
            cache[:, :, missing:] = places[index]
            places[index] = cache
    return bool(groups)


def extend(cache: Any, like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """`cache` as a clip with room for the frames of `like` after it, and the cache that those will leave.

    The clip lasts until the next call. `None` unless the gap is known to follow `cache`. The ring then stands
    still, so the other caches in it stay intact.
    """
    if (ticket := getattr(cache, _TICKET, None)) is None:
        return None
    (ring, start, turn), step = ticket, like.shape[1]
    frames = ring.frames
    fits = (len(like), like.shape[2:], like.device, dtype) == (
        1,
        frames.shape[1:],
        frames.device,
        frames.dtype,
    )
    if not fits or turn != ring.turn or step > STEP or ring.step not in (None, step):
        return None
    ring.turn, ring.step = turn + 1, step
    # The frames past one lap stand in for the first ones, so that no clip has to wrap around.
    lap = 2 * ring.caches + step
    if start >= lap:
        frames[start - lap : start - lap + 2] = frames[start : start + 2]
        start -= lap
    return frames[None, start : start + 2 + step], ring.cache_at(start + step, turn + ring.caches)
