"""Split a list of jobs into records, whatever its format. A bad record is replaced by its error."""

import codecs
import csv
import difflib
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError
from surestep.generation.messages import Message, Notify, shorten

MAX_FILE_BYTES = 2**28
MAX_LINE_LENGTH = 2**20
# A table may have a title above its header.
_MAX_HEADER_LINE = 20
_UNREADABLE = re.compile(r"\.(ya?ml|rtf|docx?|xlsx?|od[st]|pages|numbers|pdf)", re.IGNORECASE)
# How such files begin, whatever they are called.
_SIGNATURES = {b"{\\rtf": "an .rtf file", b"PK\3\4": "a .docx, .xlsx or other zip file"}
# For a table of one column, whose commas belong to the prompts.
_NO_DELIMITER = "\x1f"


class Record(NamedTuple):
    # Such as "line 3".
    place: str
    # A JSON value, a `Row`, or a `SurestepError`.
    content: Any


class Row(dict[str, list[str]]):
    """The cells of a table's row that are not empty, by column. Several columns may share a name."""


def read_records(path: Path, keys: Collection[str], notify: Notify) -> Iterator[Record]:
    suffix, text = path.suffix.lower(), _read_text(path)
    lines = io.StringIO(text, newline=None).readlines()
    if suffix in (".csv", ".tsv"):
        return _read_table(path, lines, keys, notify)
    if suffix == ".json" and (records := _read_document(path, text)) is not None:
        return iter(records)
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    return (
        Record(f"line {number}", _problem_in(line) or (_parse_json(line) if is_json else line.strip()))
        for number, line in enumerate(lines, 1)
        if line.strip()
    )


def _read_text(path: Path) -> str:
    def refusal(kind: str) -> SurestepError:
        return SurestepError(
            f"cannot read {path}: it is {kind}; save it as .txt, .csv, .tsv, .json or .jsonl"
        )

    if _UNREADABLE.fullmatch(path.suffix):
        raise refusal(f"a {path.suffix.lower()} file")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SurestepError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise SurestepError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    for signature, kind in _SIGNATURES.items():
        if content.startswith(signature):
            raise refusal(kind)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As Windows PowerShell writes.
        return content.decode("utf-16", errors="replace")
    return content.decode("utf-8-sig", errors="surrogateescape")


def _problem_in(line: str) -> SurestepError | None:
    if len(line) > MAX_LINE_LENGTH:
        return SurestepError(f"it has {len(line):,} characters; the limit is {MAX_LINE_LENGTH:,}")
    if re.search("[\udc80-\udcff]", line):
        return SurestepError("it is not UTF-8")
    if "\0" in line:
        return SurestepError("it has a NUL character; save the file as UTF-8 text")
    return None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text.rstrip())
    except RecursionError:
        return SurestepError("it is nested too deeply")
    except json.JSONDecodeError as error:
        return SurestepError(f"it is not JSON{f' at line {error.lineno}' * (error.lineno > 1)}: {error.msg}")
    except ValueError:
        return SurestepError("it has a number with too many digits")


def _read_document(path: Path, text: str) -> list[Record] | None:
    """None if it has a value on each line."""
    document = _parse_json(text)
    if isinstance(document, SurestepError):
        if re.match(r"\s*(\[|\{\s*\n)", text):
            raise SurestepError(f"cannot read {path}: {document}")
        return None
    items = document if isinstance(document, list) else [document]
    return [Record(f"item {number}", item) for number, item in enumerate(items, 1)]


def _read_table(path: Path, lines: list[str], keys: Collection[str], notify: Notify) -> Iterator[Record]:
    if header := _find_header(lines, keys):
        start, delimiter, names = header
        _check_columns(path, names, keys, notify)
        # Spreadsheets write an empty row as delimiters alone, and Excel may name its delimiter first.
        if not all(re.fullmatch(r'[\s,;"]*|sep=.\s*', line) for line in lines[: start - 1]):
            notify(Message(f"ignoring what {path} has above its header, which is line {start}"))
    else:
        start, delimiter, names = 0, _NO_DELIMITER, ["prompt"]
        if any(map(str.strip, lines)):
            notify(Message(f'{path} has no column named "prompt", so each whole line is taken as a prompt'))
    for number, cells in _split_rows(lines, start, delimiter):
        if isinstance(cells, SurestepError):
            yield Record(f"line {number}", cells)
        elif any(cell.strip() for cell in cells):
            yield Record(f"line {number}", _problem_in("".join(cells)) or _row_of(names, cells, keys))


def _find_header(lines: list[str], keys: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The number of its line, its delimiter and its names."""
    for number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        delimiter = max((_NO_DELIMITER, ",", ";", "\t"), key=line.count)
        _, cells = next(_split_rows([line], 0, delimiter))
        if isinstance(cells, SurestepError):
            continue
        names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
        if "prompt" in names or (
            {"image", "seed"} & set(names) and all(name in keys for name in names if name)
        ):
            return number, delimiter, names
    return None


def _check_columns(path: Path, names: list[str], keys: Collection[str], notify: Notify) -> None:
    unknown = [name for name in names if name and name not in keys]
    for name in unknown:
        close = difflib.get_close_matches(name[:100], keys, n=1, cutoff=0.8)
        if close := close or [key for key in keys if key.startswith(f"{name}_") or name == f"{key}_scale"]:
            raise SurestepError(f"{path} has a column {shorten(name)}; did you mean {close[0]}?")
    if unknown:
        notify(
            Message(f"ignoring these columns of {path}, which are not job keys: {', '.join(unknown)[:200]}")
        )


def _split_rows(
    lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str] | SurestepError]]:
    """With the number of each one's first line. A quote that is left open spoils only its own line."""
    while start < len(lines):
        rest = (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        cells: list[str] | SurestepError
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error as error:
            # Not every program that writes tabs gives quotes a meaning.
            is_plain = delimiter in ("\t", _NO_DELIMITER)
            cells = lines[start].split(delimiter) if is_plain else SurestepError(f"it is not CSV: {error}")
            length = 1
        yield start + 1, cells
        start += length


def _row_of(names: list[str], cells: list[str], keys: Collection[str]) -> Row | SurestepError:
    row = Row()
    for index, cell in enumerate(map(str.strip, cells)):
        name = names[index] if index < len(names) else None
        if cell and name is None:
            return SurestepError(
                f"it has {len(cells)} cells, and the header {len(names)}; quote a cell with commas"
            )
        if cell and name in keys:
            row.setdefault(str(name), []).append(cell)
    return row
