"""Gather a `Report` from the engines. Nothing here changes a model."""

from collections import Counter

from torch import nn

from surestep.models import spec_for
from surestep.runtime import placement
from surestep.runtime.attachment import bypassed_entry_point, engine_of, models_in
from surestep.runtime.engine import Engine
from surestep.runtime.guards.coverage import count_blocks
from surestep.runtime.guards.prequantized import quantizer_of
from surestep.runtime.report import Fallback, Report
from surestep.utils.names import join_names
from surestep.utils.support import note_on_newer_diffusers

_COUNTS = ("fast_calls", "plain_calls", "blocks_fast", "blocks_total", "graphs_captured")


def report_on(parts: dict[str, nn.Module]) -> Report:
    total = Report(parts={name: _report_on_part(name, part) for name, part in parts.items()})
    for report in total.parts.values():
        total.fallbacks += report.fallbacks
        for count in _COUNTS:
            setattr(total, count, getattr(total, count) + getattr(report, count))
    total._vram = placement.describe(parts)
    if note := note_on_newer_diffusers():
        total._notes[note] = None
    return total


def _report_on_part(name: str, part: nn.Module) -> Report:
    report = Report()
    models = models_in(part)
    if not models:
        report._notes[f"left as it was: no rewrite for {type(part).__name__}"] = None
    for path, model in models.items():
        report.blocks_total += count_blocks(model)
        if (engine := engine_of(model)) is None:
            report._notes[f"{path} is not accelerated".strip()] = None
        else:
            for block, reason in _add_model(report, model, engine):
                report.fallbacks.append(Fallback(name, join_names(path, block), reason))
    return report


def _add_model(report: Report, model: nn.Module, engine: Engine) -> list[tuple[str, str]]:
    """Add the model's counts and notes. Returns its fallbacks."""
    spec, stats, executor = spec_for(model), engine.stats, engine.executor(model)
    report.fast_calls += stats.fast_calls
    report.plain_calls += stats.plain_calls
    report.graphs_captured += stats.graphs_captured
    if spec.why_disabled:
        return [("", spec.why_disabled)]
    scan = engine.scan(model)
    report._notes |= dict.fromkeys(executor.notes(model, scan))
    for quantizer, count in Counter(filter(None, map(quantizer_of, model.modules()))).items():
        report._notes[f"{count} layers are quantized by {quantizer}"] = None
    if stats.cached_calls:
        report._notes[f"calls from the step cache: {stats.cached_calls}"] = None
    fallbacks = [(scan.names[block], reason.text) for block, reason in (scan.unreachable | scan.slow).items()]
    # What calls have shown of single blocks need not hold once the model has changed.
    is_stale = executor.has_changed(scan)
    fallbacks += [(block, reason) for block, reason in stats.fallbacks if not (block and is_stale)]
    if spec.executor != "graph_only" and (method := bypassed_entry_point(model)):
        cause = f"has had its {method} replaced, and no call has reached surestep since: accelerate it again"
        fallbacks.insert(0, ("", cause))
    elif not stats.ran_plain:
        fast = {scan.names[block] for block in scan.taken if block not in scan.slow}
        report.blocks_fast += len(
            {*fast, *[""] * spec.is_block(model)} - (set() if is_stale else stats.declined)
        )
    return list(dict.fromkeys(fallbacks))
