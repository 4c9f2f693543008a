"""A model's weights outside its blocks. They are all on the GPU while it runs."""

from typing import Any

import torch

from surestep.utils.torch_private import subclasses_ignored
from surestep.weights.channels_last import as_stored
from surestep.weights.packing import part_of
from surestep.weights.streaming.gpu import Gpu
from surestep.weights.streaming.group import Group


class OuterWeights:
    """Each has memory of its own, so that `layout` can arrange them as it does a resident model's."""

    def __init__(self, group: Group, gpu: Gpu) -> None:
        self.group, self._gpu = group, gpu
        self._views: list[list[Any]] = []
        self._versions: list[int | None] = []
        self._is_lent = False
        self.moves = 0

    @property
    def held(self) -> int:
        return self.group.nbytes if self._views else 0

    def lend(self) -> None:
        entries = self.group.entries
        versions = [entry.version() for entry in entries]
        with torch.inference_mode(False), torch.no_grad():
            if not self._views:
                self._upload()
            elif versions != self._versions:
                self._refresh(versions)
        self._versions = versions
        self._is_lent = True
        for entry, views in zip(entries, self._views, strict=True):
            entry.lend(views)

    def take_back(self) -> None:
        if self._is_lent:
            entry: Any
            for entry, views in zip(self.group.entries, self._views, strict=True):
                entry.take_back(views, may_move=True)
            self._is_lent = False

    def evict(self) -> None:
        self.take_back()
        views, self._views = self._views, []
        self.moves += bool(views)
        with subclasses_ignored(), torch.inference_mode(False):
            for (view,) in views:  # A snapshot of the model may still hold the parameter.
                view.parameter.data = view.parameter.new_empty(0)

    def _upload(self) -> None:
        views, event = [], None
        for entry, (host,) in zip(self.group.entries, self.group.carve(self.group.host), strict=True):
            target = part_of(self._gpu.empty(host.nbytes), 0, host.shape, host.dtype)
            event = self._gpu.upload(target, host)
            views.append(entry.views([target]))
        if event is not None:
            self._gpu.wait(event)
        self._views = views

    def _refresh(self, versions: list[int | None]) -> None:
        """In place, so that graphs stay valid."""
        for entry, (view,), now, then in zip(
            self.group.entries, self._views, versions, self._versions, strict=True
        ):
            if now != then:
                as_stored(view.parameter).copy_(entry.weights[0].stored.original)
                view.version = view.parameter._version
