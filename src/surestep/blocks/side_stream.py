"""A second branch of a CUDA graph, for small work that depends only on a model's conditioning."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class SideStream:
    """Lives as long as one capture."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._awaited: set[tuple[int, int]] = set()
        # Freed memory would be reused in one stream's order, while the other may still be reading it.
        self._kept: list[Any] = []

    def run(self, work: Callable[[], Result], source: Tensor) -> Result:
        """`work` reads nothing but weights and `source`, so it may run as early as `source` is ready."""
        main = torch.cuda.current_stream()
        if (id(source), source._version) not in self._awaited:
            self._awaited.add((id(source), source._version))
            self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            result = work()
        main.wait_stream(self._stream)
        self._kept.append((source, result))
        return result
