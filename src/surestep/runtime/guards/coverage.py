"""Whether a model gains anything from being accelerated, and if not, why."""

from collections.abc import Callable, Iterator

from torch import nn

from surestep.models.rewrites import is_block
from surestep.runtime import conventions
from surestep.runtime.guards import regions
from surestep.runtime.guards.opaque import IGNORED, why_altered, why_opaque
from surestep.runtime.stats import Options
from surestep.utils.names import is_within
from surestep.utils.torch_private import is_compiled_in_place


def why_no_layer_is_fast(block: nn.Module, why_left: Callable[[nn.Module], str | None]) -> str | None:
    """A block does not count as fast if all its matmuls and convolutions run other code."""

    def verdicts(module: nn.Module) -> Iterator[str | None]:
        for child in module.children():
            # A hook around an inner block leaves its layers to us.
            if not is_block(child) and (reason := why_left(child)):
                if any(weight.dim() > 1 for weight in child.parameters()):
                    yield reason
            elif isinstance(child, nn.Linear | nn.Conv2d | nn.Conv3d):
                yield None
            else:
                yield from verdicts(child)

    first = None
    for reason in verdicts(block):
        if reason is None:
            return None
        first = first or reason
    return first and f"has no fast layer: the first {first}"


def why_no_speedup(model: nn.Module, options: Options) -> str | None:
    """It only reads the model, and stops at the first fast block. What the user ignores is no cause."""
    names = {module: name for name, module in model.named_modules()}
    is_compiled = conventions.is_compiled(model)
    blocks = list(regions.repeated_blocks(model)) if is_compiled else list(filter(is_block, names))
    if not blocks:
        return f"is a {type(model).__name__}, which has no rewrite and declares no repeated blocks"
    first = None
    for block in blocks:
        if is_within(names[block], options.ignored) or is_compiled_in_place(block):
            return None
        if is_compiled:
            reason = regions.why_eager(model, block, names[block], options)
        else:
            reason = why_altered(block) or why_no_layer_is_fast(
                block, lambda layer: why_opaque(layer, options.capturable)
            )
        if reason in (None, IGNORED):
            return None
        first = first or f"has no fast block: {names[block]} {reason}"
    return first
