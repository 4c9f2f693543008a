"""One model's call with its repeated blocks under torch.compile, which is done once for all of a kind."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.errors import one_line
from surestep.runtime.dispatch import detoured, run_own, running
from surestep.runtime.executors.rewritten import Outcome
from surestep.runtime.guards import probe
from surestep.runtime.guards.opaque import IGNORED
from surestep.runtime.guards.regions import Regions
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.recovery import non_finite
from surestep.runtime.stats import Options, Stats
from surestep.utils import arguments
from surestep.utils.torch_private import compiler_errors, without_duck_shapes

_FAILED = "failed to compile with"


class CompiledPath:
    def __init__(self, options: Options, stats: Stats) -> None:
        self._options, self._stats = options, stats
        self._regions: Regions | None = None
        # Kinds of block, with a type and a device: those that agree with eager, and why others do not.
        self._checked: set[Any] = set()
        self._failures: dict[Any, str] = {}

    def scan(self, model: nn.Module) -> Regions:
        old = self._regions
        if old is not None and old.snapshot.holds(model, every_weight=False):
            return old
        new = Regions(model, self._options)
        if old is None or not old.snapshot.equals(new.snapshot):
            self._checked.clear()
            self._stats.forget_model()
        self._regions = new
        return new

    def run(self, model: nn.Module, args: Any, kwargs: Any, upcasts: bool = False) -> Outcome:
        """The arguments are not copied: an unknown model may hand results back through them."""
        regions = self.scan(model)
        fallbacks = dict(regions.unreachable)
        detours = {block: partial(self._run_block, block, fallbacks) for block in regions.taken}
        precision = non_finite.InFp32() if upcasts else nullcontext()
        with torch.no_grad(), running(None), detoured(detours), without_duck_shapes(), precision:
            output = run_own(model, args, kwargs)
        self._stats.was_fast = any(block not in fallbacks for block in regions.taken)
        self._stats.declined = {regions.names[block] for block in fallbacks}
        for block, reason in fallbacks.items():
            self._stats.fall_back(regions.names[block], reason, self._options.strict and reason != IGNORED)
        return Outcome(output, arguments.largest_magnitudes(output))

    def _run_block(
        self, block: nn.Module, fallbacks: dict[nn.Module, str], /, *args: Any, **kwargs: Any
    ) -> Any:
        own = type(block).forward
        try:
            arguments.describe((args, kwargs))
        except TypeError as error:  # Such as a cache, which the check would advance twice.
            fallbacks[block] = str(error)
            return own(block, *args, **kwargs)
        key = own, *((tensor.dtype, tensor.device) for tensor in arguments.tensors_in((args, kwargs))[:1])
        if key in self._failures:
            fallbacks[block] = self._failures[key]
            return own(block, *args, **kwargs)
        if key not in self._checked:
            output, reason, is_proven = _check(block, args, kwargs)
            if is_proven:
                self._checked.add(key)
        else:
            try:
                return _compiled(own)(block, *args, **kwargs)
            except compiler_errors() as error:
                output = own(block, *args, **kwargs)  # If this raises too, the compiler was not at fault.
                reason = f"{_FAILED} {one_line(error)}"
        if reason:
            self._failures[key] = fallbacks[block] = reason
            warnings.warn(f"surestep leaves {type(block).__name__} to eager: it {reason}", stacklevel=1)
        return output


class _Verdict(NamedTuple):
    output: Any
    why_eager: str | None = None
    is_proven: bool = False


def _check(block: nn.Module, args: Any, kwargs: Any) -> _Verdict:
    """Make one call both ways. No example can be built of a block that we do not know."""
    own = type(block).forward
    # A block may write into its arguments.
    spare_args, spare_kwargs = arguments.map_tensors(Tensor.clone, (args, kwargs))
    processors = [inner.processor for inner in block.modules() if hasattr(inner, "processor")]
    before, writes = Snapshot(block, watches_weights=False, processors=processors), _writes_to(block)
    expected = own(block, *args, **kwargs)
    if not before.holds(block, every_weight=False) or writes != _writes_to(block):
        return _Verdict(expected, "changes its own state")
    if not arguments.is_finite(expected):  # That proves nothing, and the engine will see to it.
        return _Verdict(expected)
    try:
        result = _compiled(own)(block, *spare_args, **spare_kwargs)
    except compiler_errors() as error:
        return _Verdict(expected, f"{_FAILED} {one_line(error)}")
    if reason := probe.why_different(result, expected):
        return _Verdict(expected, f"{reason} when compiled")
    return _Verdict(result, is_proven=True)  # So that the first call gives the same bits as later ones.


def _writes_to(block: nn.Module) -> list[int]:
    return [buffer._version for buffer in block.buffers() if not buffer.is_inference()]


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # As one graph, so that a failure comes before any of the block has run.
    return torch.compile(forward, dynamic=True, fullgraph=True)
