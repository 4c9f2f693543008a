"""Comparing the releases of other packages."""

import re


def release_of(version: str) -> tuple[int, ...]:
    """Its first two numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
