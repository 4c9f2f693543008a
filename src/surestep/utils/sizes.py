"""Amounts of memory, as people write them."""

import re

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*([kmg]i?)?b\s*", re.IGNORECASE)


def parse_size(text: str) -> int | None:
    """A GB is 10^9 bytes, and a GiB 2^30."""
    match = _SIZE.fullmatch(text)
    return match and int(float(match[1]) * _UNITS[(match[2] or "").lower()])


def format_size(nbytes: int, rounds_up: bool = False) -> str:
    unit, name = (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB")
    tenths = -(-10 * nbytes // unit) if rounds_up else round(10 * nbytes / unit)
    return f"{tenths / 10:.1f} {name}"
