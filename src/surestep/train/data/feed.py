"""The stream of training batches, kept in step between the processes."""

from collections.abc import Callable

from surestep.errors import SurestepError
from surestep.train.config.settings import ClipSettings
from surestep.train.data.loading import Batch, Tally, read_batches
from surestep.train.data.schedule import Schedule
from surestep.train.ranks import Ranks


class BadDataError(SurestepError):
    """Every process raises it at the same batch."""


class Feed:
    def __init__(
        self,
        schedule: Schedule,
        position: int,
        settings: ClipSettings,
        workers: int,
        ranks: Ranks,
        say: Callable[[str], None],
    ) -> None:
        share = schedule.batch_size // ranks.count
        mine = (batch[ranks.rank * share :][:share] for batch in schedule.batches_from(position))
        self._readings = read_batches(mine, settings, workers)
        self._ranks, self._tally, self._patience = ranks, Tally(say), 2 * schedule.batches_an_epoch
        # Of batches taken, not of those that the workers have read ahead.
        self.position = position

    def take(self) -> Batch:
        """The next batch that every process could fill."""
        for _ in range(self._patience):
            reading = next(self._readings)
            self.position += 1
            self._tally.note(reading)
            is_short, is_hopeless = self._ranks.any(reading.pixels is None, self._tally.has_too_many_failures)
            if is_hopeless:
                break
            if not is_short:
                return reading.on(self._ranks.device)
        raise BadDataError("too many files cannot be read; repair or remove those listed above")

    def close(self) -> None:
        self._readings.close()
