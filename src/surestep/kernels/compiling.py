"""Compile many kernels at once, during a dry run of a call."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from queue import SimpleQueue
from typing import Any

import torch
import triton

from surestep.utils.context import set_to

_MOST_COMPILERS = 16
Request = Callable[[], Any]


class SkippedLaunches:
    def __init__(self) -> None:
        self.requests: SimpleQueue[Request | None] = SimpleQueue()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, compile_kernel: Request) -> None:
        self._count += 1
        self.requests.put(compile_kernel)


skipped_launches: ContextVar[SkippedLaunches | None] = ContextVar("surestep_skipped_launches", default=None)


@contextmanager
def rehearsal(device: torch.device) -> Iterator[SkippedLaunches]:
    """Within it, a kernel's first launch is skipped and counted, while other threads compile the kernel.

    Results are garbage if the count has grown. A kernel that does not compile fails again when launched.
    """
    skipped = SkippedLaunches()
    with set_to(skipped_launches, skipped), ThreadPoolExecutor(1) as thread:
        thread.submit(_serve, skipped.requests, device)
        try:
            yield skipped
        finally:
            skipped.requests.put(None)


def _serve(requests: "SimpleQueue[Request | None]", device: torch.device) -> None:
    """In a thread, since Triton takes a second to set itself up, as do cuBLAS and cuDNN in the caller's."""
    with (
        torch.cuda.device(device),
        _Compilers(min(_MOST_COMPILERS, os.cpu_count() or 1)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        with suppress(Exception):
            _set_triton_up()
        for compile_kernel in iter(requests.get, None):
            with suppress(Exception):
                compile_kernel()


def _set_triton_up() -> None:
    """It hashes its own binary and builds a C module, and would do one after the other."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(import_module("triton.runtime.cache").triton_key)
        triton.runtime.driver.active.get_current_target()


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def compile_with_launcher() -> Any:
            kernel = compile_kernel(*args, **kwargs)
            # Only to fill the cache: each launcher is C, and building it takes as long as a small kernel.
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(compile_with_launcher)
