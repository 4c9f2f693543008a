"""Which blocks stay on the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

# One is filled while the other is read.
SLOTS = 2
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Spread(NamedTuple):
    # Indices of blocks.
    resident: frozenset[int]
    # The size of each slot that the others stream through.
    slot: int
    nbytes: int


def spread(sizes: Sequence[int], room: int, streams: bool = True) -> Spread:
    """As many as fit in `room` beside the slots, or the choice that needs the least if none does.

    Blocks leave in a fixed order, so a change of room moves few of them. Multiples of the golden ratio keep
    those that stream evenly spaced at any count, and weighting them by size evens out the bytes to copy.
    """

    def turn_to_leave(index: int) -> float:
        turn = (index * _GOLDEN_RATIO + 0.5) % 1
        # A graph starts its first copy with the call, so the first blocks stay longer.
        return (max(turn, 0.2) if index < len(sizes) // 8 else turn) * sizes[index]

    order = sorted(range(len(sizes)), key=turn_to_leave)
    best, slot, held = Spread(frozenset(order), 0, sum(sizes)), 0, sum(sizes)
    for count, index in enumerate(order, 1):
        if best.nbytes <= room:
            break
        held, slot = held - sizes[index], max(slot, sizes[index]) if streams else 0
        if (nbytes := held + SLOTS * slot) < best.nbytes:
            best = Spread(frozenset(order[count:]), slot, nbytes)
    return best
