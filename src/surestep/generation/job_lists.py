"""Make the jobs of a list. A bad line becomes a job that holds its error."""

import re
from collections import Counter
from dataclasses import replace
from os.path import exists
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError
from surestep.generation.list_files import Row, read_records
from surestep.generation.messages import Notify, shorten
from surestep.generation.request import Request, parse_argument, parse_lora, parse_size

MAX_JOBS = 1_000_000
# `list` stands for one string or several.
_KEYS: dict[str, type] = {
    **dict.fromkeys(("prompt", "negative_prompt", "mask", "control_image", "size", "scheduler", "out"), str),
    **dict.fromkeys(("steps", "frames", "seed", "count"), int),
    **dict.fromkeys(("guidance", "strength", "flow_shift", "fps"), float),
    **dict.fromkeys(("image", "lora"), list),
    "set": dict,
}
_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    list: "a string or a list of strings",
    dict: "an object",
}


class Job(NamedTuple):
    # Where the list has it, such as "line 3".
    place: str
    request: Request | SurestepError
    # The output file's name, if the line gives one.
    name: str | None = None


def read_jobs(path: Path, defaults: Request, notify: Notify) -> list[Job]:
    jobs: list[Job] = []
    repeats: Counter[str] = Counter()
    for place, content in read_records(path, _KEYS.keys(), notify):
        if len(jobs) == MAX_JOBS:
            raise SurestepError(f"{path} holds more than {MAX_JOBS:,} jobs; split it")
        try:
            options = _options_in(content)
            name = options.pop("out", None)
            if name is not None and (Path(name).name != name or not name):
                raise SurestepError(f"out must be a file's name, with no folder, not {shorten(name)}")
            request = replace(defaults, **_fields_for(options, defaults, path.parent))
            if "seed" not in options:  # Whoever repeats a line wants another image.
                repeats[key := repr(request)] += 1
                request = replace(request, seed=request.seed + repeats[key] - 1)
            jobs.append(Job(place, request, name))
        except SurestepError as error:
            jobs.append(Job(place, error))
    if not jobs:
        raise SurestepError(f"{path} holds no prompts; write one on each line")
    return jobs


def _options_in(content: Any) -> dict[str, Any]:
    if isinstance(content, SurestepError):
        raise content
    if isinstance(content, str):
        return {"prompt": content}
    if isinstance(content, Row):
        return {key: _from_cells(key, cells) for key, cells in content.items()}
    if not isinstance(content, dict):
        raise SurestepError("it is neither a prompt nor an object")
    if unknown := [key for key in content if key not in _KEYS]:
        raise SurestepError(f"unknown key {shorten(unknown[0])}; the keys are {', '.join(_KEYS)}")
    return {key: _from_json(key, value) for key, value in content.items() if value is not None}


def _from_json(key: str, value: Any) -> Any:
    kind: Any = _KEYS[key]
    if kind is list and isinstance(value, str):
        return [value]
    # pandas writes 20.0 in a column with gaps. Beyond this, a float has lost digits.
    if {kind, type(value)} == {int, float} and abs(value) < 2**53 and value == int(value):
        return kind(value)
    if type(value) is not kind or (kind is list and not all(isinstance(item, str) for item in value)):
        raise _wrong_type(key, value)
    return value


def _from_cells(key: str, cells: list[str]) -> Any:
    kind = _KEYS[key]
    if kind is list:
        return cells
    if kind is dict:
        return dict(map(parse_argument, cells))
    if len(cells) > 1:
        raise SurestepError(f"it has {len(cells)} cells for {key}; keep one")
    # Spreadsheets write 20 as 20.00, and in many countries 7.5 as 7,5. But 1,000 may be a thousand.
    text = re.sub(r"[.,]0{1,2}$", "", cells[0]) if kind is int else cells[0]
    try:
        return kind(text.replace(",", ".") if kind is float else text)
    except ValueError as error:
        raise _wrong_type(key, cells[0]) from error


def _wrong_type(key: str, value: Any) -> SurestepError:
    return SurestepError(f"{key} must be {_TYPE_NAMES[_KEYS[key]]}, not {shorten(value)}")


def _fields_for(options: dict[str, Any], defaults: Request, folder: Path) -> dict[str, Any]:
    """Files are found from the list's folder."""
    fields = {key: value for key, value in options.items() if key not in ("lora", "set")}
    for key in options.keys() & {"mask", "control_image"}:
        fields[key] = folder / options[key]
    if "image" in options:
        first, *others = [folder / name for name in options["image"]] or [None]
        fields |= {"image": first, "more_images": tuple(others) or None}
    if "size" in options:
        fields["size"] = parse_size(options["size"])
    if "lora" in options:
        loras = [
            (str(folder / name) if name and exists(folder / name) else name, scale)
            for name, scale in map(parse_lora, options["lora"])
        ]
        fields["loras"] = tuple(loras) or None
    if "set" in options:
        fields["arguments"] = {**(defaults.arguments or {}), **options["set"]} or None
    return fields
