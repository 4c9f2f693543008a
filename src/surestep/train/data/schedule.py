"""Which files make each batch. It follows from the seed alone, so one number says where a run stands."""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from surestep.train.config.settings import count_batches
from surestep.train.data.entries import Entry

_MAX_CANDIDATES = 16


class Sample(NamedTuple):
    """One sample: the first of `candidates` that can be read. `seed` fixes its crop and its noise."""

    candidates: tuple[Entry, ...]
    seed: int


class Schedule:
    """A batch is all videos or all images. It spans all ranks, each of which takes a shard."""

    def __init__(self, entries: list[Entry], batch_size: int, seed: int, limit: int | float | None) -> None:
        self._groups = [
            [entry for entry in entries if entry.is_video == is_video] for is_video in (True, False)
        ]
        self.batch_size, self._seed = batch_size, seed
        self._batches = [math.ceil(len(group) / batch_size) for group in self._groups]
        self.batches_per_epoch = count_batches(limit, sum(self._batches))

    def batches_from(self, position: int) -> Iterator[list[Sample]]:
        first_epoch, start = divmod(position, self.batches_per_epoch)
        for epoch in count(first_epoch):
            random = np.random.default_rng([self._seed, epoch])
            orders = [random.permutation(len(group)) for group in self._groups]
            groups = random.permutation(np.repeat([0, 1], self._batches))
            taken = np.bincount(groups[:start], minlength=2)
            for group in groups[start : self.batches_per_epoch]:
                places = range(taken[group] * self.batch_size, (taken[group] + 1) * self.batch_size)
                yield [self._sample(epoch, group, orders[group], place) for place in places]
                taken[group] += 1
            start = 0

    def _sample(self, epoch: int, group: int, order: np.ndarray, place: int) -> Sample:
        """The last batch of an epoch is filled from its start."""
        chosen = order.take(range(place, place + min(len(order), _MAX_CANDIDATES)), mode="wrap")
        seed = np.random.SeedSequence([self._seed, epoch, group, place]).generate_state(1, np.uint64)[0]
        return Sample(tuple(self._groups[group][at] for at in chosen), int(seed))


def fixed_batches(entries: list[Entry]) -> list[list[Sample]]:
    """For validation: every file once, with the same crop in every run."""
    return [[Sample((entry,), at)] for at, entry in enumerate(entries)]
