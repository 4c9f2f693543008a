"""Which of a node's calls ran through surestep, and why the others did not."""

import logging
from collections import Counter

from surestep.errors import one_line

from .families import UnsupportedError

_log = logging.getLogger("surestep")


class CallLog:
    def __init__(self) -> None:
        # By the method, and the reason why ComfyUI's code ran it.
        self._calls: Counter[tuple[str, str | None]] = Counter()

    def note(self, method: str, reason: str | None) -> None:
        if reason is not None and not self._calls[method, reason]:
            _log.warning("surestep: ComfyUI's own code runs %s, because %s", method, reason)
        self._calls[method, reason] += 1

    def lines(self) -> list[str]:
        lines = []
        for (method, reason), count in self._calls.items():
            how = "ran through surestep" if reason is None else f"ran ComfyUI's own code, because {reason}"
            lines.append(f"{method}: {count} call{'s' * (count > 1)} {how}")
        return lines


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, UnsupportedError) else f"surestep failed with {one_line(error)}"
