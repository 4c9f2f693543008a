"""Find a transformer's repeated blocks, also where it does not declare them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from surestep.utils.names import join_names

_ATTENTION = re.compile(r"attn|attention|qkv|q_proj|to_q", re.IGNORECASE)
_CONTAINERS = (nn.ModuleList, nn.Sequential)


def repeated_blocks(model: nn.Module) -> dict[nn.Module, str]:
    """The outermost ones, each with its name. If it declares none that it has, those in its lists."""
    class_names = getattr(model, "_repeated_blocks", None) or ()

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
        for name, child in module.named_children():
            if type(child).__name__ in class_names:
                yield child, join_names(prefix, name)
            else:
                yield from search(child, join_names(prefix, name))

    return dict(search(model, "")) or dict(stacked_blocks(model))


def stacked_blocks(
    module: nn.Module, skips: Callable[[nn.Module], object] = lambda module: False, prefix: str = ""
) -> Iterator[tuple[nn.Module, str]]:
    """The members of its lists that hold attention, each with its name. A stage yields its own blocks."""
    for name, child in module.named_children():
        if not skips(child):
            path = join_names(prefix, name)
            inner = list(stacked_blocks(child, skips, path))
            is_member = isinstance(module, _CONTAINERS) and not isinstance(child, nn.ModuleList)
            if is_member and not has_repeats(inner) and _holds_attention(child):
                yield child, path
            else:
                yield from inner


def has_repeats(blocks: list[tuple[nn.Module, str]]) -> bool:
    return any(count > 1 for count in Counter(type(block) for block, _ in blocks).values())


def _holds_attention(module: nn.Module) -> bool:
    """By names, since users write their own."""
    layers = (f"{name} {type(layer).__name__}" for name, layer in module.named_modules() if name)
    return any(map(_ATTENTION.search, layers))
