# ruff: noqa: N802
"""Scripts reset OneFlow's runtime before they load a graph again. surestep has no such state to reset."""

from typing import Any


def TryCloseDefaultSession() -> None:
    """Has no effect."""


def NewDefaultSession(env: Any) -> None:
    """Has no effect."""
