"""Gather a `Report` from the engines."""

from torch import nn

from surestep.models.rewrites import is_block
from surestep.ops.backend import why_no_kernels
from surestep.runtime import conventions
from surestep.runtime.attachment import bypassed_entry_point, engine_of, models_in
from surestep.runtime.executors.graph_only import TextEngine
from surestep.runtime.guards.regions import repeated_blocks
from surestep.runtime.guards.scan import Scan
from surestep.runtime.report import Fallback, Report
from surestep.utils.names import join_names
from surestep.weights import quantize

_COUNTS = ("fast_calls", "plain_calls", "blocks_fast", "blocks_total", "graphs_captured")


def report_on(parts: dict[str, nn.Module]) -> Report:
    total = Report(parts={name: _report_on_part(name, part) for name, part in parts.items()})
    for report in total.parts.values():
        total.fallbacks += report.fallbacks
        for count in _COUNTS:
            setattr(total, count, getattr(total, count) + getattr(report, count))
    return total


def _report_on_part(name: str, part: nn.Module) -> Report:
    report = Report()
    models = models_in(part)
    if not models:
        report._notes[f"left as it was: no rewrite for {type(part).__name__}"] = None
    for path, model in models.items():
        is_compiled = conventions.is_compiled(model)
        report.blocks_total += (
            len(repeated_blocks(model)) if is_compiled else sum(map(is_block, model.modules()))
        )
        engine = engine_of(model)
        if engine is None:
            report._notes[f"{path} is not accelerated".strip()] = None
            continue
        report.graphs_captured += engine.stats.graphs_captured
        if isinstance(engine, TextEngine):
            report._notes[_note_on_text(model, engine)] = None
            continue
        scan, stats = engine.scan(model), engine.stats
        taken = [scan.names[block] for block in scan.taken if block not in scan.slow]
        if method := bypassed_entry_point(model):
            cause = (
                f"has had its {method} replaced, and no call has reached surestep since: accelerate it again"
            )
            report.fallbacks.append(Fallback(name, path, cause))
        elif not stats.ran_plain:
            report.blocks_fast += len({*taken, *[""] * is_block(model)} - stats.declined)
        report.fast_calls += stats.fast_calls
        report.plain_calls += stats.plain_calls
        unreachable = {
            (scan.names[block], reason): None for block, reason in (scan.unreachable | scan.slow).items()
        }
        for block_name, reason in unreachable | stats.fallbacks:
            report.fallbacks.append(Fallback(name, join_names(path, block_name), reason))
        if is_compiled:
            how = "its repeated blocks go through torch.compile" if taken else "its output is only checked"
            report._notes[f"no rewrite for {type(model).__name__}: {how}"] = None
        if engine.options.fp8 and isinstance(scan, Scan):
            if scan.quantized_layers:
                how = "multiplied in FP8" if stats.multiplies_in_fp8 else "dequantized for each matmul"
                used = f", and {how}" if stats.fast_calls else ""
                report._notes[f"{scan.quantized_layers} weights are stored in FP8{used}"] = None
            elif obstacle := quantize.why_not(model):
                report._notes[f"no FP8: {obstacle}"] = None
        if stats.cached_calls:
            report._notes[f"calls from the step cache: {stats.cached_calls}"] = None
        if stats.device is not None and (no_kernels := why_no_kernels(stats.device)):
            report._notes[f"on PyTorch ops: {no_kernels}"] = None
    return report


def _note_on_text(model: nn.Module, engine: TextEngine) -> str:
    note = f"no rewrite for {type(model).__name__}"
    if engine.obstacle:
        return f"{note}, and no CUDA graph: {engine.obstacle}"
    return f"{note}: it runs in a CUDA graph" if engine.stats.graphs_captured else f"left as it was: {note}"
