"""What runs fast, what does not, and why."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from surestep.blocks import is_block
from surestep.ops.backend import why_no_kernels
from surestep.runtime.attachment import engine_of, join_names, models_in
from surestep.runtime.patching import is_wrapped

_COUNTS = ("fast_calls", "plain_calls", "blocks_fast", "blocks_total", "graphs_captured")


class Fallback(NamedTuple):
    """A block or layer that diffusers' own code ran. `block` is empty where that is the whole part."""

    part: str
    block: str
    reason: str


@dataclass
class Report:
    """Counts since `accelerate`. `blocks_fast` follows the latest call."""

    fast_calls: int = 0
    plain_calls: int = 0
    blocks_fast: int = 0
    blocks_total: int = 0
    graphs_captured: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)
    parts: dict[str, "Report"] = field(default_factory=dict)
    _notes: dict[str, None] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        rows = [("part", "blocks fast", "fast calls", "plain calls", "graphs", "")]
        for name, part in (self.parts or {"": self}).items():
            counts = map(str, (part.fast_calls, part.plain_calls, part.graphs_captured))
            rows.append((name, f"{part.blocks_fast}/{part.blocks_total}", *counts, "; ".join(part._notes)))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        places: dict[str, list[str]] = {}
        for part_name, block, reason in self.fallbacks:
            places.setdefault(reason, []).append(join_names(part_name, block))
        for reason, (first, *others) in places.items():
            lines.append(f"{first} {reason}" + (f" (as do {len(others)} more)" if others else ""))
        return "\n".join(lines)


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
        report.blocks_total += sum(map(is_block, model.modules()))
        engine = engine_of(model)
        if engine is None:
            why = "has a replaced forward" if is_wrapped(model) else "is not accelerated"
            report._notes[f"{path} {why}".strip()] = None
            continue
        survey, ledger = engine.survey(model), engine.ledger
        taken = [survey.names[block] for block in survey.blocks if block in survey.rewrites]
        report.blocks_fast += len({*taken, *[""] * is_block(model)} - ledger.declined)
        report.fast_calls += ledger.fast_calls
        report.plain_calls += ledger.plain_calls
        report.graphs_captured += ledger.graphs_captured
        unreachable = {(survey.names[block], reason): None for block, reason in survey.unreachable.items()}
        for block_name, reason in unreachable | ledger.fallbacks:
            report.fallbacks.append(Fallback(name, join_names(path, block_name), reason))
        if ledger.device is not None and (no_kernels := why_no_kernels(ledger.device)):
            report._notes[f"on PyTorch ops: {no_kernels}"] = None
    return report
