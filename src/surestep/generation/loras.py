"""Merge exactly the LoRAs that a request names, whatever was merged before."""

from collections.abc import Mapping
from os.path import exists
from pathlib import Path
from typing import Any

from surestep import lora
from surestep.generation.messages import Field, RequestError

# Files that jobs have used stay loaded, up to this number, so that a list may alternate between them.
_MAX_IDLE = 4
_SUFFIXES = (".safetensors", ".bin", ".pt", ".ckpt")


def require_source(source: str) -> None:
    may_be_on_hub = source.count("/") == 1 and Path(source).suffix not in _SUFFIXES
    if not (exists(source) or may_be_on_hub):
        raise RequestError(Field("lora"), f" names {source}, but there is no such file")


class Loras:
    def __init__(self, pipe: Any, named: Mapping[str, str]) -> None:
        self._pipe, self._named = pipe, named
        # None after a switch that failed.
        self._merged: tuple[tuple[str, float], ...] | None = ()
        for name, source in named.items():
            lora.load(pipe, source, name, scale=None)

    def switch_to(self, wanted: tuple[tuple[str, float], ...]) -> None:
        if wanted == self._merged:
            return
        self._merged = None
        names, loaded = [name for name, _ in wanted], lora.loaded(self._pipe)
        # They are merged in the order of loading, which decides the rounding, and more than that for DoRA.
        kept = 0
        for name in loaded:
            kept += names[kept : kept + 1] == [name]
        idle = [name for name in loaded if name not in names and name not in self._named]
        if stale := [name for name in names[kept:] if name in loaded] + idle[:-_MAX_IDLE]:
            lora.delete(self._pipe, stale)
        for name in names[kept:]:
            lora.load(self._pipe, self._named.get(name, name), name, scale=None)
        lora.activate(self._pipe, dict(wanted))
        self._merged = wanted
