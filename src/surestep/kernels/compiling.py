"""Compile many kernels at once, during a dry run of a call."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton

from surestep.utils.context import set_to

skipped_launches: ContextVar[list[Any] | None] = ContextVar("surestep_skipped_launches", default=None)


@contextmanager
def rehearsal() -> Iterator[list[Any]]:
    """Within it, a kernel's first launch is skipped and joins the list, while threads compile the kernel.

    Results are garbage if the list has grown. A kernel that does not compile fails again when launched.
    """
    skipped: list[Any] = []
    with (
        set_to(skipped_launches, skipped),
        _Compilers(min(8, os.cpu_count() or 1)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        yield skipped


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def compile_with_launcher() -> Any:
            kernel = compile_kernel(*args, **kwargs)
            # Only to fill the cache: each launcher is C, and building it takes as long as a small kernel.
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(compile_with_launcher)
