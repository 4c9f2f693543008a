"""Which files make each batch. It follows from the seed alone, so one number says where a run stands."""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from surestep.train.config.settings import count_batches
from surestep.train.data.entries import Entry

_MOST_CANDIDATES = 16


class Ticket(NamedTuple):
    """One sample: the first of `candidates` that can be read. `seed` fixes its crop and its noise."""

    candidates: tuple[Entry, ...]
    seed: int


class Schedule:
    """A batch is all videos or all images. It spans the processes, each of which takes its share."""

    def __init__(self, entries: list[Entry], batch_size: int, seed: int, limit: int | float | None) -> None:
        self._kinds = [[entry for entry in entries if entry.is_video == kind] for kind in (True, False)]
        self.batch_size, self._seed = batch_size, seed
        self._batches = [math.ceil(len(kind) / batch_size) for kind in self._kinds]
        self.batches_an_epoch = count_batches(limit, sum(self._batches))

    def batches_from(self, position: int) -> Iterator[list[Ticket]]:
        first_epoch, start = divmod(position, self.batches_an_epoch)
        for epoch in count(first_epoch):
            random = np.random.default_rng([self._seed, epoch])
            orders = [random.permutation(len(kind)) for kind in self._kinds]
            kinds = random.permutation(np.repeat([0, 1], self._batches))
            taken = np.bincount(kinds[:start], minlength=2)
            for kind in kinds[start : self.batches_an_epoch]:
                places = range(taken[kind] * self.batch_size, (taken[kind] + 1) * self.batch_size)
                yield [self._ticket(epoch, kind, orders[kind], place) for place in places]
                taken[kind] += 1
            start = 0

    def _ticket(self, epoch: int, kind: int, order: np.ndarray, place: int) -> Ticket:
        """The last batch of an epoch is filled from its start."""
        chosen = order.take(range(place, place + min(len(order), _MOST_CANDIDATES)), mode="wrap")
        seed = np.random.SeedSequence([self._seed, epoch, kind, place]).generate_state(1, np.uint64)[0]
        return Ticket(tuple(self._kinds[kind][at] for at in chosen), int(seed))


def fixed_batches(entries: list[Entry]) -> list[list[Ticket]]:
    """For validation: every file once, with the same crop in every run."""
    return [[Ticket((entry,), at)] for at, entry in enumerate(entries)]
