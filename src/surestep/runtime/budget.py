"""What a budget of VRAM means for a pipeline: which parts are offloaded, and the least that it needs."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from torch import nn

from surestep.errors import SurestepError
from surestep.models import spec_for
from surestep.models.stacks import repeated_blocks, stacked_blocks
from surestep.runtime.attachment import models_in
from surestep.utils.names import is_within
from surestep.utils.sizes import format_size, parse_size
from surestep.weights.streaming.division import Division, Sizes, divide

# A part below this share of the budget is not worth moving. On the GPU it also keeps its CUDA graphs.
_SMALL = 0.03
# Besides the weights: the workspaces of cuBLAS and cuDNN, and the activations of a small image.
LEAST_ACTIVATIONS = 256 * 2**20


class Layout(NamedTuple):
    """Parts go by their names."""

    offloaded: dict[str, Division]
    sizes: dict[str, Sizes]
    # The bytes that never leave the GPU.
    fixed: int

    @property
    def least(self) -> int:
        largest = max((self.sizes[name].least for name in self.offloaded), default=0)
        return self.fixed + largest + LEAST_ACTIVATIONS


def parse_budget(vram: Any) -> int | None:
    """None for "auto"."""
    if isinstance(vram, str) and vram == "auto":
        return None
    nbytes = parse_size(vram) if isinstance(vram, str) else vram
    if isinstance(nbytes, bool) or not isinstance(nbytes, Integral) or int(nbytes) <= 0:
        raise SurestepError(
            f'vram must be "auto", a size such as "22GiB", or a number of bytes, not {vram!r}'
        )
    return int(nbytes)


def lay_out(parts: Mapping[str, nn.Module], limit: int, ignored: tuple[str, ...] = ()) -> Layout:
    """It reads only the weights' shapes. If the limit cannot work, this is what needs the least."""
    divisions = {name: divide(part, blocks_in(part), _packs_in(part)) for name, part in parts.items()}
    sizes = {name: division.sizes() for name, division in divisions.items()}
    buffers = sum(buffer.nbytes for part in parts.values() for buffer in part.buffers())
    shared = _sharing_weights(parts)

    def with_small_parts_up_to(small: float) -> Layout:
        offloaded = {
            name: division
            for name, division in divisions.items()
            if sizes[name].total > small and name not in shared and not is_within(name, ignored)
        }
        fixed = sum(own.fixed if name in offloaded else own.total for name, own in sizes.items())
        return Layout(offloaded, sizes, fixed + buffers)

    layout = with_small_parts_up_to(_SMALL * limit)
    return layout if layout.least <= limit else with_small_parts_up_to(0)


def require_room(layout: Layout, limit: int) -> None:
    if layout.least <= limit:
        return
    sizes = layout.sizes
    largest = max(
        sizes, key=lambda name: sizes[name].least if name in layout.offloaded else sizes[name].total
    )
    raise SurestepError(
        f"{format_size(limit)} of VRAM is too little: this needs at least "
        f"{format_size(layout.least, rounds_up=True)}, mostly for {largest or 'the model'}, and more for a "
        "large image. Give a larger vram, or free some, or pass quantize"
    )


def blocks_in(part: nn.Module) -> list[nn.Module]:
    """Those that can be streamed. A VAE loops over its layers for each chunk of frames, so it has none."""
    if hasattr(type(part), "decode"):
        return []
    found = {*(block for block, _ in stacked_blocks(part))}
    for model in models_in(part).values():
        found.update(repeated_blocks(model))
    inner = {module for block in found for module in block.modules() if module is not block}
    return [module for module in part.modules() if module in found and module not in inner]


def _packs_in(part: nn.Module) -> list[Any]:
    return [pack for model in models_in(part).values() for pack in spec_for(model).packed_groups(model)]


def _sharing_weights(parts: Mapping[str, nn.Module]) -> set[str]:
    """A weight can have only one place, so parts that share one stay on the GPU."""
    owners: dict[int, str] = {}
    sharing: set[str] = set()
    for name, part in parts.items():
        for weight in part.parameters():
            if (owner := owners.setdefault(id(weight), name)) != name:
                sharing |= {owner, name}
    return sharing
