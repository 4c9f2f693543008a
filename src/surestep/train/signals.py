"""Signals wait for the end of the update, where there is a whole state to save."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)
_SAVING = (signal.SIGUSR1,) if hasattr(signal, "SIGUSR1") else ()
DEFERRED = (*_STOPPING, *_SAVING)
# A launcher may pass on a Ctrl-C that the terminal has delivered already. No person is this quick.
_ECHO_SECONDS = 0.1
_SHOW_CURSOR = "\x1b[?25h"


class Signals:
    def __init__(self) -> None:
        self.stop: int | None = None  # the first signal that asked for it
        self.wants_checkpoint = False
        self._interrupted_at: float | None = None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        handlers = [signal.signal(number, self._receive) for number in DEFERRED]
        try:
            yield
        finally:
            for number, handler in zip(DEFERRED, handlers, strict=True):
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        if number in _SAVING:
            self.wants_checkpoint = True
            return
        self.stop = self.stop or number
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            _write("\nFinishing this update, and then saving. Press Ctrl-C again to quit without saving.\n")
        elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            _write(_SHOW_CURSOR * os.isatty(2))  # The progress bar hides it.
            os._exit(128 + number)  # Unwinding would wait for whatever is stuck.


def _write(text: str) -> None:
    """Not with `print`, which the signal may have interrupted."""
    with suppress(OSError):
        os.write(2, text.encode())
