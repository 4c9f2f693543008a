"""Changes that Ctrl-C must not leave half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block has ended. Python delivers it to the main thread only."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *args: received.append(args))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def run_to_completion(work: Callable[[], object]) -> None:
    """If `work` is interrupted, run it again before the interrupt goes on. It must be safe to repeat."""
    try:
        work()
    except Exception:
        raise
    except BaseException:
        with uninterrupted():
            work()
        raise
