"""One model's call with its repeated blocks under torch.compile, which is done once for all of a class."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from surestep.models import spec_for
from surestep.ops import traced
from surestep.runtime import attention, quantizing
from surestep.runtime.dispatch import Invocation, detoured, running
from surestep.runtime.executors.attention_mode import AttentionByOp
from surestep.runtime.executors.base import Attempt, Executor, Outcome
from surestep.runtime.executors.block_compiler import BlockCompiler
from surestep.runtime.executors.block_graphs import BlockGraphs, replaying
from surestep.runtime.executors.fp32 import InFp32
from surestep.runtime.executors.graphs import Pool
from surestep.runtime.executors.stand_ins import run_with_stand_ins
from surestep.runtime.guards.regions import RegionScan
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils.reasons import Reason
from surestep.utils.torch_private import without_duck_shapes
from surestep.weights.source import Resident, WeightSource


class Compiled(Executor[RegionScan]):
    def __init__(self, options: Options, stats: Stats, pool: Pool, source: WeightSource) -> None:
        super().__init__(options, stats)
        self._source = source
        self._compiler = BlockCompiler()
        self._block_graphs = BlockGraphs(options, stats, pool)

    def run(self, model: nn.Module, call: Invocation, attempt: Attempt) -> Outcome:
        """The arguments are not copied: an unknown model may hand results back through them."""
        scan = self._prepared
        if scan is None or not scan.outline.holds(model, every_weight=False):
            scan = self.prepare(model)
        self._compiler.model_calls += 1
        blocks = _BlockCalls(scan, self._compiler, self._source, type(model).__name__)
        detours = {block: partial(blocks.run, block) for block in scan.taken}
        precision = InFp32() if attempt.upcasts else nullcontext()
        dtype = torch.float32 if attempt.upcasts else attempt.sample.dtype
        formats = quantizing.matmul_formats(scan.snapshot.quantized, attempt.sample.device, dtype)
        has_graphs = self._options.graphs is not False and scan.keeps_its_weights and not attempt.upcasts
        self._block_graphs.graphs.follow_settings()
        with (
            torch.no_grad(),
            replaying(self._block_graphs if has_graphs else None),
            running(None),
            detoured(detours),
            without_duck_shapes(),
            traced.multiplying_in(formats),
            attention.applied(model, self._options, self._stats, attempt.sample.device, dtype),
            AttentionByOp() if self._options.attention == "8bit" and not attempt.upcasts else precision,
        ):
            outcome = Outcome.of(call.run(model))
        self._stats.matmul_formats = formats
        if blocks.saw_change and self.prepare(model) is scan:
            scan.take_partial_snapshots(model)
        self._stats.was_fast = any(block not in blocks.fallbacks for block in scan.taken)
        self._stats.declined = {scan.names[block] for block in blocks.fallbacks}
        for block, reason in blocks.fallbacks.items():
            self._stats.fall_back(scan.names[block], reason, self._options.strict)
        return outcome

    def reset(self) -> None:
        self._compiler.forget_checks()
        self._block_graphs.graphs.reset()

    def notes(self, model: nn.Module, scan: RegionScan) -> Iterator[str]:
        yield from quantizing.notes(model, self._options, self._stats)
        yield from attention.notes(self._stats)
        if self._block_graphs.graphs.refused:
            yield f"no CUDA graph: {self._block_graphs.why_refused}"
        how = "its repeated blocks go through torch.compile" if scan.taken else "its output is only checked"
        since = f", since {cause}" if (cause := spec_for(model).why_generic) else ""
        yield f"no rewrite for {type(model).__name__}{since}: {how}"

    def _new_scan(self, model: nn.Module) -> RegionScan:
        return RegionScan(model, self._options, lends_weights=type(self._source) is not Resident)


class _BlockCalls:
    """Those within one call of a model."""

    def __init__(
        self, scan: RegionScan, compiler: BlockCompiler, source: WeightSource, model_name: str
    ) -> None:
        self._source = source
        self._scan, self._compiler, self._announce = scan, compiler, partial(_announce, model_name)
        self.fallbacks: dict[nn.Module, Reason] = dict(scan.unreachable)
        self.saw_change = False

    def run(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._scan.interiors[block].holds(block, every_weight=False):
            if not self.saw_change:
                self._compiler.forget_checks()
            self.saw_change = True
            if reason := self._scan.why_left_now(block):
                self.fallbacks[block] = reason
                return type(block).forward(block, *args, **kwargs)
        scales = self._scan.lora_scales[block].values()
        work = partial(self._compiler.run, block, args, kwargs, scales, self._announce)
        output, reason = (
            run_with_stand_ins(block, self._source, work) if self._scan.needs_stand_ins else work()
        )
        if reason:
            self.fallbacks[block] = reason
        return output


@cache
def _announce(model_name: str) -> None:
    """Once for a class of model. At a warning's level, since Python shows no lower one by default."""
    logging.getLogger("surestep").warning(
        "surestep: compiling the blocks of %s, which can take a minute, and again when a size first changes. "
        'To hide this, call logging.getLogger("surestep").setLevel("ERROR").',
        model_name,
    )
