"""A model with no rewrites: its repeated blocks, and which of them torch.compile may take."""

from typing import Any

from torch import nn

from surestep.blocks.lora import is_lora
from surestep.models.stacks import repeated_blocks
from surestep.runtime.dispatch import can_patch
from surestep.runtime.guards.calls import is_parallel
from surestep.runtime.guards.opaque import why_altered, why_untraceable
from surestep.runtime.guards.prequantized import quantizer_of
from surestep.runtime.guards.scan import Scan
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.options import Options
from surestep.utils.hooks import has_library_hook
from surestep.utils.names import is_within
from surestep.utils.reasons import IGNORED, REPLACED, Reason
from surestep.utils.torch_private import is_compiled_in_place


class RegionScan(Scan):
    def __init__(self, model: nn.Module, options: Options, lends_weights: bool = False) -> None:
        """With `lends_weights`, a block holds other parameters while it runs."""
        super().__init__()
        self._options, self._lends_weights = options, lends_weights
        self.names, self.patched = repeated_blocks(model), self.taken
        for block, name in self.names.items():
            if is_compiled_in_place(block):
                # The user's own compiling would take each of our patches for a new class of block.
                self.unpatched.append(block)
            elif reason := _why_left(block, name, options) or _why_none_compile(model):
                self.unreachable[block] = reason
                self.unpatched.append(block)
            elif can_patch(block):
                self.taken.append(block)
            else:
                self.unreachable[block] = REPLACED
        self.needs_stand_ins = bool(options.quantize) or any(map(quantizer_of, model.modules()))
        is_offloaded = lends_weights or any(map(has_library_hook, self.names))
        self.keeps_its_weights = not (is_offloaded or self.needs_stand_ins)
        # The live scales of each block's first LoRA layer, by adapter.
        self.lora_scales: dict[nn.Module, Any] = {
            block: next((inner.scaling for inner in block.modules() if is_lora(inner)), {})
            for block in self.taken
        }

    def take_snapshot(self, model: nn.Module) -> Snapshot:
        self.take_partial_snapshots(model)
        return super().take_snapshot(model)

    def take_partial_snapshots(self, model: nn.Module) -> None:
        """Checking a whole model keeps the GPU waiting. A block is checked while the one before it runs."""
        within = {inner for block in self.taken for inner in block.modules() if inner is not block}
        self.outline = Snapshot(model, watches_weights=False, processors=[], unread=within)
        self.interiors = {
            block: Snapshot(block, watches_weights=False, processors=[], skips_parameters=self._lends_weights)
            for block in self.taken
        }

    def why_left_now(self, block: nn.Module) -> Reason | None:
        """For a block that has changed since this scan."""
        return _why_left(block, self.names[block], self._options)


def _why_none_compile(model: Any) -> Reason | None:
    sharding = model._parallel_config.context_parallel_config if is_parallel(model) else None
    if sharding is not None and (sharding.ulysses_anything or sharding.ring_anything):
        return Reason("asks other processes for their sizes, which torch.compile cannot trace")
    return None


def _why_left(block: nn.Module, name: str, options: Options) -> Reason | None:
    """A hook on the block itself runs around what is compiled. torch.compile would miss a new one within."""
    for inner_name, inner in block.named_modules(prefix=name):
        if is_within(inner_name, options.ignored):
            return IGNORED
        if inner is not block and (reason := why_untraceable(inner, options.capturable)):
            return reason.after(f"holds a {type(inner).__name__} that")
    return why_altered(block, trusts_its_class=True)
