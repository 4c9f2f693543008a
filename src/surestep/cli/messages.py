"""Print notices and errors, with request fields spelled as flags."""

import re
import sys
from typing import TextIO

from tqdm import tqdm

from surestep.errors import SurestepError
from surestep.generation.messages import Message, RequestError

# A terminal would obey these, or reorder the line. The last are bytes that could not be decoded.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def say(text: object) -> None:
    _print(text, sys.stdout)


def warn(text: object) -> None:
    _print(f"surestep: {text}", sys.stderr)


def print_notice(message: Message) -> None:
    warn(message.render(_flag_of))


def print_error(error: SurestepError) -> None:
    warn(error.message.render(_flag_of) if isinstance(error, RequestError) else error)


def _print(text: object, file: TextIO) -> None:
    """On a line of its own, even while a progress bar is drawn."""
    tqdm.write(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text)), file)
    file.flush()


def _flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"
