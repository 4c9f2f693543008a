"""Read a job list. A bad line becomes a job that holds its error."""

import codecs
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError
from surestep.generation.request import Request, parse_size

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = dict.fromkeys(("prompt", "image", "size", "out"), str) | dict.fromkeys(
    ("steps", "frames", "seed", "count"), int
)


class Job(NamedTuple):
    line: int
    request: Request | SurestepError
    # The output file's name, if the line gives one.
    name: str | None = None


def read_jobs(path: Path, defaults: Request) -> list[Job]:
    jobs = []
    repeats: Counter[Request] = Counter()
    lines_by_name: dict[str, int] = {}
    for number, line in enumerate(_read_lines(path), 1):
        if not line.strip():
            continue
        try:
            options = _parse(line, is_json=path.suffix.lower() in _JSON_SUFFIXES)
            name = options.pop("out", None)
            if "image" in options:
                options["image"] = path.parent / options["image"]
            if "size" in options:
                options["size"] = parse_size(options["size"])
            request = replace(defaults, **options)
            if name is not None:
                _claim(name, number, lines_by_name)
            if "seed" not in options:  # Whoever repeats a line wants another image.
                repeats[request] += 1
                request = replace(request, seed=request.seed + repeats[request] - 1)
            jobs.append(Job(number, request, name))
        except SurestepError as error:
            jobs.append(Job(number, error))
    if not jobs:
        raise SurestepError(f"{path} holds no prompts; write one on each line")
    return jobs


def _read_lines(path: Path) -> list[bytes]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SurestepError(f"cannot read {path}: {error.strerror}") from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As Windows PowerShell writes.
        content = content.decode("utf-16", errors="replace").encode()
    return content.removeprefix(codecs.BOM_UTF8).splitlines()


def _parse(line: bytes, is_json: bool) -> dict[str, Any]:
    try:
        text = line.decode().strip()
        options = json.loads(text) if is_json else text
    except UnicodeDecodeError as error:
        raise SurestepError("it is not UTF-8") from error
    except ValueError as error:
        raise SurestepError(f"it is not JSON: {getattr(error, 'msg', error)}") from error
    if isinstance(options, str):
        return {"prompt": options}
    if not isinstance(options, dict):
        raise SurestepError("it is neither a prompt nor an object")
    for key, value in options.items():
        if key not in _KEYS:
            raise SurestepError(f"unknown key {key!r}; the keys are {', '.join(_KEYS)}")
        if value is not None and type(value) is not _KEYS[key]:
            expected = "a string" if _KEYS[key] is str else "an integer"
            raise SurestepError(f"{key} must be {expected}, not {json.dumps(value)}")
    return {key: value for key, value in options.items() if value is not None}


def _claim(name: str, line: int, lines_by_name: dict[str, int]) -> None:
    if Path(name).name != name:
        raise SurestepError(f"out must be a file's name, with no folder, not {name!r}")
    # Some file systems ignore case.
    if (first := lines_by_name.setdefault(name.casefold(), line)) != line:
        raise SurestepError(f"line {first} already writes {name}; choose another name")
