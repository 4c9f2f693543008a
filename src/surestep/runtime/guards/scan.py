"""What a model is made of at present: its blocks, and the places where unknown code runs."""

from collections.abc import Iterable
from typing import Any

from diffusers.models.attention import AttentionModuleMixin
from torch import nn

from surestep.blocks import lora
from surestep.blocks.call import Rewrite
from surestep.blocks.projections import ATTENTION
from surestep.blocks.strengths import strength_attribute
from surestep.models import spec_for
from surestep.runtime.dispatch import can_patch
from surestep.runtime.guards.opaque import why_altered, why_opaque, why_unsteady
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.options import Options
from surestep.utils.hooks import has_library_hook
from surestep.utils.names import is_within
from surestep.utils.reasons import IGNORED, Code, Reason
from surestep.utils.torch_private import is_compiled_in_place


class Scan:
    """It holds the model's modules, but not the model, whose attribute it is."""

    # What the model was like when this was last known to describe it.
    snapshot: Snapshot

    def __init__(self) -> None:
        self.names: dict[nn.Module, str] = {}
        # The blocks that surestep can run, and those that it cannot, each with the reason.
        self.taken: list[nn.Module] = []
        self.unreachable: dict[nn.Module, Reason] = {}
        # Those of `taken` that gain next to nothing.
        self.slow: dict[nn.Module, Reason] = {}
        # The modules that need a patch on their forward, and those that must have none.
        self.patched: Iterable[nn.Module] = ()
        self.unpatched: list[nn.Module] = []
        self.runs_only_known_code = False

    def take_snapshot(self, model: nn.Module) -> Snapshot:
        return Snapshot(model, watches_weights=False, processors=[])


class RewriteScan(Scan):
    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        self.spec = spec = spec_for(model)
        self.names = {module: name for name, module in model.named_modules() if name}
        self.opaque: dict[nn.Module, Reason] = {}
        self.rewrites: dict[nn.Module, Rewrite] = {}
        # Attention layers whose processor the user has declared safe to capture. They run their own forward.
        self.capturable = {
            module
            for module in model.modules()
            if isinstance(module, ATTENTION) and type(module.processor) in options.capturable
        }
        self._processors = [layer.processor for layer in model.modules() if layer in self.capturable]
        capturable = tuple({type(processor) for processor in self._processors})
        # These hold their choice of back end.
        self._processors += [
            layer.processor for layer in self.names if isinstance(layer, AttentionModuleMixin)
        ]
        # A capturable processor reads its strength in Python, so a change has to drop its graph.
        self._adapters = [
            layer.processor
            for layer in self.names
            if isinstance(layer, AttentionModuleMixin)
            and layer not in self.capturable
            and strength_attribute(layer.processor) == "scale"
        ]
        ignored = options.ignored
        if spec.is_transformer:
            # The user's own compiling would take each of our patches for a new class of block.
            ignored += tuple(name for module, name in self.names.items() if is_compiled_in_place(module))
        for module, name in self.names.items():
            if is_within(name, ignored):
                self.opaque[module] = IGNORED
                self.unpatched.append(module)
            else:
                self._examine(module, name, capturable)
        self.patched = self.rewrites
        self.taken = [module for module in self.rewrites if spec.is_block(module)]
        if self.opaque:
            self.slow = {block: reason for block in self.taken if (reason := self._why_slow(block))}
        self.model_alteration = why_altered(model)
        self.is_watched = bool(self.model_alteration) or any(self._sees_images(model, m) for m in self.opaque)
        self._unknown = {
            module: reason
            for module, reason in self.opaque.items()
            if not (spec.is_denoiser and reason.code is Code.PREQUANTIZED)
        }
        # Whether all code is ours, diffusers', a known quantizer's or declared capturable.
        self.is_trusted = not self._unknown and not self.model_alteration
        # Those layers may wait for the GPU, or allocate their weights anew.
        self.why_no_graph = next((f"{self.names[layer]} {why}" for layer, why in self.opaque.items()), None)
        self.runs_only_known_code = self.is_trusted and not self.capturable
        self.has_small_images = spec.has_small_images(model)
        # Offloading hooks keep copies of weights, and move them on other streams.
        self.weights_stay_put = not any(map(has_library_hook, self.names))

    def take_snapshot(self, model: nn.Module, skipped: Iterable[nn.Module] = ()) -> Snapshot:
        unread = {inner for block in skipped for inner in block.modules() if inner is not block}
        return Snapshot(model, self.weights_stay_put, self._processors, unread, self._adapters)

    def exposed_modules(self) -> set[nn.Module]:
        """Unknown code may `view` the weights within it, as DoRA does. A hook only runs around a module."""
        unknown = (module for module, reason in self.opaque.items() if reason.code is not Code.HOOKED)
        return {inner for module in (*unknown, *self.capturable) for inner in module.modules()}

    def why_untrusted(self) -> str | None:
        if self.model_alteration:
            return f"it {self.model_alteration}"
        return next((f"{self.names[module]} {reason}" for module, reason in self._unknown.items()), None)

    def _why_slow(self, block: nn.Module) -> Reason | None:
        """A block does not count as fast if all its matmuls and convolutions run other code."""
        first = None
        for reason in self._verdicts_within(block):
            if reason is None:
                return None
            first = first or reason
        return first and first.after("has no fast layer: the first")

    def _verdicts_within(self, module: nn.Module) -> Iterable[Reason | None]:
        for child in module.children():
            # A hook around an inner block leaves its layers to us.
            if child in self.opaque and not self.spec.is_block(child):
                if self.opaque[child].code is Code.PREQUANTIZED:
                    yield None
                elif any(weight.dim() > 1 for weight in child.parameters()):
                    yield self.opaque[child]
            elif isinstance(child, nn.Linear | nn.Conv2d | nn.Conv3d):
                yield None
            else:
                yield from self._verdicts_within(child)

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

    def _examine(self, module: nn.Module, name: str, capturable: tuple[Any, ...]) -> None:
        if reason := why_opaque(module, self.spec.processors, capturable):
            self.opaque[module] = reason
        rewrite = self.spec.rewrite_for(module, name)
        # A hook runs around a block's forward, so the block itself may still be rewritten.
        is_altered = reason and (why_altered(module) or lora.is_lora(module))
        if rewrite and not is_altered and can_patch(module):
            self.rewrites[module] = rewrite
        elif self.spec.is_block(module):
            self.unreachable[module] = reason or Reason(f"is a {type(module).__name__}, a subclass")
