"""The blocks of causal video VAEs. They keep diffusers' chunks, and its caches of earlier frames."""

from typing import Any

from surestep.blocks.causal import cogvideox, wan

REWRITES = {**cogvideox.REWRITES, **wan.REWRITES}
HALVES: tuple[Any, ...] = (*cogvideox.HALVES, *wan.HALVES)
CONVOLUTIONS = (*cogvideox.CONVOLUTIONS, *wan.CONVOLUTIONS)
