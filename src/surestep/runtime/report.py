"""What runs fast, what does not, and why."""

from dataclasses import dataclass, field
from typing import NamedTuple

from surestep.utils.names import join_names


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
    _vram: list[str] = field(default_factory=list, repr=False)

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
        if self.parts:  # Or the notes are in the only row.
            lines += self._notes
        return "\n".join(lines + self._vram)
