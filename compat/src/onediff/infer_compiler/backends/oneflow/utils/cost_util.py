"""Log the time and the memory that a function or a block of code takes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from onediff.utils import logger
from oneflow._oneflow_internal import GetCPUMemoryUsed, GetCUDAMemoryUsed, eager

__all__ = ["cost_cnt"]


def cost_cnt(debug: bool | Callable[..., Any] = False, message: str = "") -> Any:
    """A context manager or a decorator, which measures if `debug` is true. A bare `@cost_cnt` always does."""
    if callable(debug):
        return _measured(True, debug.__name__)(debug)
    return _measured(debug, message.strip() or "the measured code")


@contextmanager
def _measured(is_on: bool, label: str) -> Iterator[None]:
    if not is_on:
        yield
        return
    before = _readings()
    yield
    seconds, gpu, host = (now - then for now, then in zip(_readings(), before, strict=True))
    logger.warning(
        "%s took %.3f s, %+d MiB of GPU memory and %+d MiB of host memory", label, seconds, gpu, host
    )


def _readings() -> tuple[float, int, int]:
    eager.Sync()
    return time.perf_counter(), GetCUDAMemoryUsed(), GetCPUMemoryUsed()
