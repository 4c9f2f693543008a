"""Print notices and errors, with request fields spelled as flags."""

import sys

from surestep.errors import SurestepError
from surestep.generation.messages import Message, RequestError


def warn(text: object) -> None:
    print(f"surestep: {text}", file=sys.stderr, flush=True)


def print_notice(message: Message) -> None:
    warn(message.render(_flag_of))


def print_error(error: SurestepError) -> None:
    warn(error.message.render(_flag_of) if isinstance(error, RequestError) else error)


def _flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"
