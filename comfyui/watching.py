"""Reach into a running call through its source of weights: a hook would make the blocks fall back."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import comfy.model_management
import torch
from torch import nn

from surestep.runtime.attachment import engine_of, named_models
from surestep.weights.source import Resident

# Queued work cannot be cancelled, so the host may be only so many blocks ahead of the GPU.
_BLOCKS_AHEAD = 4


class _Cancelled(BaseException):
    """Carries ComfyUI's exception past the engine, which would take it for a failure and rerun the call."""


class Watcher(Resident):
    """Lets the user cancel a call, and sends one that will not fit straight to bands."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._queued: deque[Any] = deque()
        self._needs_bands = self._is_capturing = False

    def attach(self, accelerated: nn.Module) -> None:
        for engine in filter(None, map(engine_of, named_models(accelerated).values())):
            engine.use_source(self)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """A capture may neither wait for the GPU nor stop halfway."""
        try:
            self._is_capturing = True
            yield
        finally:
            self._is_capturing = False

    @contextmanager
    def watching(self, device: torch.device, needs_bands: bool) -> Iterator[None]:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._needs_bands = needs_bands
        try:
            yield
        except _Cancelled as cancelled:
            raise cancelled.args[0] from None
        finally:
            self._queued.clear()

    def acquire(self, block: nn.Module) -> AbstractContextManager[Any]:
        if self._stream is not None and not self._is_capturing:
            self._queued.append(self._stream.record_event())
            if len(self._queued) > _BLOCKS_AHEAD:
                self._queued.popleft().synchronize()
        self._stop_if_cancelled()
        return super().acquire(block)

    def get(self, layer: nn.Module, name: str) -> Any:
        # A real OOM may never come: Windows spills VRAM into host RAM, and a CPU's process is killed.
        if self._needs_bands:
            self._needs_bands = False
            raise torch.OutOfMemoryError("the whole call needs more memory than is free")
        self._stop_if_cancelled()  # Within a block, each band reads the weights anew.
        return super().get(layer, name)

    def _stop_if_cancelled(self) -> None:
        try:
            if not self._is_capturing:
                comfy.model_management.throw_exception_if_processing_interrupted()
        except comfy.model_management.InterruptProcessingException as interrupt:
            raise _Cancelled(interrupt) from None
