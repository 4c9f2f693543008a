"""Check most of a transformer for changes while the GPU runs its first blocks.

Checking all of Qwen-Image first would keep the GPU waiting for 3 ms in each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from surestep.models import ModelSpec
from surestep.runtime import dispatch
from surestep.runtime.guards.calls import is_parallel
from surestep.runtime.guards.scan import RewriteScan
from surestep.utils import arguments

# Of the blocks. The GPU must have enough of their work queued to last through the check of the others.
_CHECKED_FIRST = 1 / 8


class ModelChangedError(Exception):
    """The call must start again. No changed block has run, and nor has any unknown code."""


def can_start_again(model: nn.Module, spec: ModelSpec, call: dispatch.Invocation) -> bool:
    """Whether a call that runs only known code can be abandoned halfway, and leave no trace."""
    if not spec.is_transformer or call.is_replaced or is_parallel(model):
        return False
    try:
        arguments.describe((call.args, call.kwargs))
    except TypeError:  # Such as a KV cache.
        return False
    return True


class LateCheck:
    def __init__(self, model: nn.Module, scan: RewriteScan) -> None:
        """`scan` must describe the model as it is now."""
        self.scan = scan
        self._later = frozenset(scan.taken[1 + int(_CHECKED_FIRST * len(scan.taken)) :])
        self._all_but_later = scan.take_snapshot(model, self._later)

    def may_start(self, model: nn.Module) -> bool:
        return self._all_but_later.holds(model, every_weight=False)

    @contextmanager
    def finishing(self, model: nn.Module) -> Iterator[None]:
        """Checks the rest before the first of the later blocks runs, or at the end if none does."""
        is_checked = False

        def check() -> None:
            nonlocal is_checked
            if not (is_checked or self.scan.snapshot.holds(model, every_weight=False)):
                raise ModelChangedError
            is_checked = True

        with dispatch.before_blocks(dict.fromkeys(self._later, check)):
            yield
        check()
