"""The stream of training batches, kept in step across ranks."""

from collections.abc import Callable

from surestep.errors import SurestepError
from surestep.train.config.settings import ClipSettings
from surestep.train.data.loading import Batch, FileProblems, read_batches
from surestep.train.data.schedule import Schedule
from surestep.train.ranks import Ranks


class BadDataError(SurestepError):
    """Every rank raises it at the same batch."""


class BatchStream:
    def __init__(
        self,
        schedule: Schedule,
        position: int,
        settings: ClipSettings,
        workers: int,
        ranks: Ranks,
        log: Callable[[str], None],
    ) -> None:
        shard_size = schedule.batch_size // ranks.world_size
        shard = (batch[ranks.rank * shard_size :][:shard_size] for batch in schedule.batches_from(position))
        self._loaded = read_batches(shard, settings, workers)
        self._ranks, self._problems, self._max_attempts = (
            ranks,
            FileProblems(log),
            2 * schedule.batches_per_epoch,
        )
        # Of batches taken, not of those that the workers have read ahead.
        self.position = position

    def take(self) -> Batch:
        """The next batch that every rank could fill."""
        for _ in range(self._max_attempts):
            loaded = next(self._loaded)
            self.position += 1
            self._problems.note(loaded)
            is_short, should_abort = self._ranks.any(
                loaded.pixels is None, self._problems.has_too_many_failures
            )
            if should_abort:
                break
            if not is_short:
                return loaded.on(self._ranks.device)
        raise BadDataError("too many files cannot be read; repair or remove those listed above")

    def close(self) -> None:
        self._loaded.close()
