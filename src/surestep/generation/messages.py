"""Notices and errors that name request fields. Each front end spells a field in its own way."""

import reprlib
from collections.abc import Callable
from typing import NamedTuple

from surestep.errors import SurestepError

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


class Field(NamedTuple):
    """A field of `Request`."""

    name: str


class Message:
    """Text with fields in it. `str` shows each field by its name."""

    def __init__(self, *parts: str | Field) -> None:
        self._parts = parts

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(part.name for part in self._parts if isinstance(part, Field))

    def render(self, spell: Callable[[str], str]) -> str:
        return "".join(spell(part.name) if isinstance(part, Field) else part for part in self._parts)

    def __str__(self) -> str:
        return self.render(str)


# Takes what the user should know about a generation that still succeeds.
Notify = Callable[[Message], None]


class RequestError(SurestepError):
    """The request cannot run until one of `message.fields` changes."""

    def __init__(self, *parts: str | Field) -> None:
        super().__init__(*parts)
        self.message = Message(*parts)

    def __str__(self) -> str:
        return str(self.message)


class OutOfMemoryError(RequestError):
    """The request is valid, but too large for the device as it is now."""


def shorten(value: object) -> str:
    """A user's value, quoted for a message of one line."""
    return _SHORT.repr(value)
