"""A model with no rewrites: its repeated blocks, and which of them torch.compile may take."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from surestep.runtime import conventions, patching
from surestep.runtime.dispatch import BlockForward
from surestep.runtime.guards.opaque import IGNORED, why_altered, why_untraceable
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.stats import Options
from surestep.utils.names import is_within, join_names
from surestep.utils.torch_private import is_compiled_in_place


def repeated_blocks(model: nn.Module) -> dict[nn.Module, str]:
    """The outermost ones, each with its name."""
    kinds = getattr(model, "_repeated_blocks", None) or ()

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
        for name, child in module.named_children():
            if type(child).__name__ in kinds:
                yield child, join_names(prefix, name)
            else:
                yield from search(child, join_names(prefix, name))

    return dict(search(model, ""))


class Regions:
    """Patches the blocks that it takes. It does not hold the model, whose attribute it is."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.names = repeated_blocks(model)
        self.taken: list[nn.Module] = []
        self.unreachable: dict[nn.Module, str] = {}
        self.slow: dict[nn.Module, str] = {}
        for block, name in self.names.items():
            if is_compiled_in_place(block):
                # The user's own compiling would take each of our patches for a new kind of block.
                patching.uninstall(block)
            elif reason := why_eager(model, block, name, options):
                self.unreachable[block] = reason
                patching.uninstall(block)
            elif patching.installed(block) or patching.install(block, BlockForward(block)):
                self.taken.append(block)
            else:
                self.unreachable[block] = "has a replaced forward"
        self.snapshot = Snapshot(model, watches_weights=False, processors=[])


def why_eager(model: nn.Module, block: nn.Module, name: str, options: Options) -> str | None:
    return _why_left(block, name, options) or _why_none_compile(model)


def _why_none_compile(model: Any) -> str | None:
    sharing = model._parallel_config.context_parallel_config if conventions.is_parallel(model) else None
    if sharing is not None and (sharing.ulysses_anything or sharing.ring_anything):
        return "asks other processes for their sizes, which torch.compile cannot trace"
    return None


def _why_left(block: nn.Module, name: str, options: Options) -> str | None:
    """A hook on the block itself runs around what is compiled. torch.compile would miss a new one within."""
    for inner_name, inner in block.named_modules(prefix=name):
        if is_within(inner_name, options.ignored):
            return IGNORED
        if inner is not block and (reason := why_untraceable(inner, options.capturable)):
            return f"holds a {type(inner).__name__} that {reason}"
    return why_altered(block, trusts_its_class=True)
