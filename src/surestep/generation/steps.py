"""Follow a pipeline's steps through its progress bar. Every pipeline has one, but not all take a callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# Takes the steps that are done, and their total.
OnStep = Callable[[int, int], None]


class Cancelled(BaseException):
    """Carries what an `OnStep` raised past the handlers for a pipeline's own errors."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Bar(tqdm):
    def __init__(self, iterable: Any, total: int | None, on_step: OnStep | None, is_shown: bool) -> None:
        super().__init__(iterable, total=total, disable=not is_shown)
        self._on_step, self._done = on_step, 0

    def __iter__(self) -> Iterator[Any]:
        with self:
            for item in self.iterable:
                yield item
                self.update()

    def update(self, n: Any = 1) -> None:
        super().update(n)
        self._done += n
        if self._on_step is not None:
            try:
                self._on_step(self._done, max(self._done, self.total or 0))
            except Exception as error:
                raise Cancelled(error) from None


@contextmanager
def following(pipe: Any, on_step: OnStep | None, shows_bar: bool) -> Iterator[None]:
    def progress_bar(iterable: Any = None, total: int | None = None) -> _Bar:
        return _Bar(iterable, total, on_step, shows_bar)

    owners = list(_with_blocks(getattr(pipe, "_blocks", pipe)))
    for owner in owners:
        vars(owner)["progress_bar"] = progress_bar
    try:
        yield
    finally:
        for owner in owners:
            vars(owner).pop("progress_bar", None)


def _with_blocks(owner: Any) -> Iterator[Any]:
    """In a modular pipeline, the block that loops has the bar."""
    yield owner
    for block in getattr(owner, "sub_blocks", {}).values():
        yield from _with_blocks(block)
