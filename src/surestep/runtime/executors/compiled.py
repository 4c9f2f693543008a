"""One model's call with its repeated blocks under torch.compile, which is done once for all of a class."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.errors import one_line
from surestep.runtime.dispatch import Invocation, detoured, running
from surestep.runtime.executors.base import Attempt, Executor, Outcome
from surestep.runtime.executors.fp32 import InFp32
from surestep.runtime.guards import probe
from surestep.runtime.guards.regions import RegionScan
from surestep.runtime.guards.snapshot import Snapshot
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils import arguments
from surestep.utils.reasons import Reason
from surestep.utils.torch_private import compiler_errors, without_duck_shapes

_FAILED = "failed to compile with"


class Compiled(Executor[RegionScan]):
    def __init__(self, options: Options, stats: Stats) -> None:
        super().__init__(options, stats)
        # Classes of block, with a dtype and a device: those that agree with eager, and why others do not.
        self._checked: set[Any] = set()
        self._failures: dict[Any, Reason] = {}

    def run(self, model: nn.Module, call: Invocation, attempt: Attempt) -> Outcome:
        """The arguments are not copied: an unknown model may hand results back through them."""
        scan = self.prepare(model)
        fallbacks = dict(scan.unreachable)
        detours = {block: partial(self._run_block, block, fallbacks) for block in scan.taken}
        precision = InFp32() if attempt.upcasts else nullcontext()
        with torch.no_grad(), running(None), detoured(detours), without_duck_shapes(), precision:
            output = call.run(model)
        self._stats.was_fast = any(block not in fallbacks for block in scan.taken)
        self._stats.declined = {scan.names[block] for block in fallbacks}
        for block, reason in fallbacks.items():
            self._stats.fall_back(scan.names[block], reason, self._options.strict)
        return Outcome.of(output)

    def reset(self) -> None:
        self._checked.clear()

    def notes(self, model: nn.Module, scan: RegionScan) -> Iterator[str]:
        how = "its repeated blocks go through torch.compile" if scan.taken else "its output is only checked"
        yield f"no rewrite for {type(model).__name__}: {how}"

    def _new_scan(self, model: nn.Module) -> RegionScan:
        return RegionScan(model, self._options)

    def _run_block(
        self, block: nn.Module, fallbacks: dict[nn.Module, Reason], /, *args: Any, **kwargs: Any
    ) -> Any:
        own = type(block).forward
        try:
            arguments.describe((args, kwargs))
        except TypeError as error:  # Such as a cache, which the check would advance twice.
            fallbacks[block] = Reason(str(error))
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
            self._failures[key] = fallbacks[block] = Reason(reason)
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
