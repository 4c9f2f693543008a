"""What a model is made of at present: its blocks, and the places where unknown code runs."""

from collections.abc import Iterable
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from torch import nn

from surestep.blocks.call import Rewrite
from surestep.models.rewrites import is_block, lora, rewrite_for
from surestep.ops.backend import small_images, why_no_kernels
from surestep.ops.op import failures
from surestep.runtime import conventions, patching
from surestep.runtime.dispatch import BlockForward
from surestep.runtime.guards import coverage, probe
from surestep.runtime.guards.opaque import (
    ATTENTION,
    HOOKED,
    IGNORED,
    has_library_hook,
    why_altered,
    why_opaque,
    why_unsteady,
)
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.stats import Options
from surestep.utils.names import is_within
from surestep.utils.torch_private import is_compiled_in_place
from surestep.weights import layout, quantize


class Scan:
    """Patches the blocks it finds. It holds the model's modules, but not the model, whose attribute it is."""

    def __init__(
        self, model: nn.Module, options: Options, arranges: bool = False, transposes: bool = True
    ) -> None:
        """`arranges` packs weights, and with `transposes` also stores convolutions' channels-last."""
        self.quantized_layers = quantize.settle(model, options) if options.fp8 else 0
        self.names = {module: name for name, module in model.named_modules() if name}
        self.opaque: dict[nn.Module, str] = {}
        self.rewrites: dict[nn.Module, Rewrite] = {}
        # Blocks that we cannot take over, each with the reason.
        self.unreachable: dict[nn.Module, str] = {}
        self.blocks = [module for module in self.names if is_block(module)]
        # Attention layers whose processor the user has declared safe to capture. They run their own forward.
        self.capturable = {
            module
            for module in model.modules()
            if isinstance(module, ATTENTION) and type(module.processor) in options.capturable
        }
        processors = [layer.processor for layer in model.modules() if layer in self.capturable]
        capturable = tuple({type(processor) for processor in processors})
        ignored = options.ignored
        if conventions.is_transformer(model):
            # The user's own compiling would take each of our patches for a new kind of block.
            ignored += tuple(name for module, name in self.names.items() if is_compiled_in_place(module))
        for module, name in self.names.items():
            if is_within(name, ignored):
                self.opaque[module] = IGNORED
                patching.uninstall(module)
            else:
                self._examine(module, name, capturable)
        self.model_alteration = why_altered(model)
        # Rewritten blocks that gain next to nothing, each with the reason.
        self.slow = {
            block: reason
            for block in (self.taken if self.opaque else ())
            if (reason := coverage.why_no_layer_is_fast(block, self.opaque.get))
        }
        self.is_watched = bool(self.model_alteration) or any(self._sees_images(model, m) for m in self.opaque)
        self.has_small_images = conventions.has_small_images(model)
        self.is_trusted = not self.opaque and not self.model_alteration
        # Offloading hooks keep copies of weights, and move them on other streams.
        settled = not any(map(has_library_hook, self.names))
        if arranges and settled:
            # Unknown code may `view` the weights within it, as DoRA does. A hook only runs around a module.
            unknown = (module for module, reason in self.opaque.items() if reason != HOOKED)
            exposed = {inner for module in (*unknown, *self.capturable) for inner in module.modules()}
            layout.disarrange(exposed)
            layout.arrange((module for module in model.modules() if module not in exposed), transposes)
        # These hold their choice of back end.
        processors += [layer.processor for layer in self.names if isinstance(layer, AttentionModuleMixin)]
        self.snapshot = Snapshot(model, watches_weights=settled, processors=processors)
        self._processors = processors
        self._failed_probe: dict[tuple[Any, ...], dict[nn.Module, str]] = {}

    @property
    def taken(self) -> list[nn.Module]:
        return [block for block in self.blocks if block in self.rewrites]

    def snapshot_without(self, model: nn.Module, blocks: Iterable[nn.Module]) -> Snapshot:
        unread = {inner for block in blocks for inner in block.modules() if inner is not block}
        return Snapshot(model, watches_weights=True, processors=self._processors, unread=unread)

    def why_untrusted(self) -> str | None:
        if self.model_alteration:
            return f"it {self.model_alteration}"
        return next((f"{self.names[module]} {reason}" for module, reason in self.opaque.items()), None)

    def failed_probe(self, device: torch.device, dtype: torch.dtype) -> dict[nn.Module, str]:
        """The blocks whose rewrite fails its probe here, each with the reason."""
        key = (device, dtype, why_no_kernels(device), len(failures))
        if key not in self._failed_probe:
            with small_images(self.has_small_images):
                self._failed_probe[key] = probe.failing(self.rewrites, device, dtype)
        return self._failed_probe[key]

    def _sees_images(self, model: nn.Module, module: nn.Module) -> bool:
        """Whether it runs other code on what blocks hand to each other, and not just within one."""
        if not (why_altered(module) or why_unsteady(module)):
            return False
        if module._forward_pre_hooks:  # It may write into its input, which must then be no copy.
            return True
        name = self.names[module]
        while name := name.rpartition(".")[0]:
            if rewrite := self.rewrites.get(model.get_submodule(name)):
                return rewrite.calls_blocks
        return True

    def _examine(self, module: nn.Module, name: str, capturable: tuple[type, ...]) -> None:
        if reason := why_opaque(module, capturable):
            self.opaque[module] = reason
        rewrite = rewrite_for(module, name)
        # A hook runs around a block's forward, so the block itself may still be rewritten.
        is_altered = reason and (why_altered(module) or lora.is_lora(module))
        if (
            rewrite
            and not is_altered
            and (patching.installed(module) or patching.install(module, BlockForward(module)))
        ):
            self.rewrites[module] = rewrite
        elif is_block(module):
            self.unreachable[module] = reason or f"is a {type(module).__name__}, a subclass"
