"""The files of a data set: those in a JSON list, or those in a folder."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError
from surestep.train.config.settings import ClipSettings

_IMAGES = {".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_VIDEOS = {
    ".avi",
    ".flv",
    ".gif",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ts",
    ".webm",
    ".wmv",
}
_SPOT_CHECKS = 200
_VALIDATION_ENDS = 100
_HOLD_OUT_ONE_IN, _MAX_HELD_OUT = 20, 16


class Entry(NamedTuple):
    path: str
    is_video: bool


def find_entries(train: ClipSettings, validation: ClipSettings | None) -> tuple[list[Entry], list[Entry]]:
    """For training and for validation."""
    if Path(train.data_json_path).is_dir() and validation is train:
        return _hold_out(_in_folder(Path(train.data_json_path)))
    entries, others = _listed(train), _listed(validation) if validation else []
    return entries, list(dict.fromkeys(others[:_VALIDATION_ENDS] + others[-_VALIDATION_ENDS:]))


def _in_folder(folder: Path) -> list[Entry]:
    entries = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            suffix = Path(name).suffix.lower()
            if not name.startswith(".") and (suffix in _VIDEOS or suffix in _IMAGES):
                entries.append(Entry(os.path.join(parent, name), suffix in _VIDEOS))
    if not entries:
        raise SurestepError(f"there is no video or image in {folder}")
    return entries


def _hold_out(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """By a hash of the name, so that the choice is spread over the folder and outlasts most changes to it."""
    count = min(_MAX_HELD_OUT, max(1, len(entries) // _HOLD_OUT_ONE_IN), len(entries) - 1)
    held = sorted(entries, key=lambda entry: zlib.crc32(os.fsencode(Path(entry.path).name)))[:count]
    return [entry for entry in entries if entry not in held], held


def _listed(settings: ClipSettings) -> list[Entry]:
    source = settings.data_json_path
    if Path(source).is_dir():
        return _in_folder(Path(source))
    try:
        records = json.loads(Path(source).read_bytes())
    except OSError as error:
        raise SurestepError(f"cannot read {source}: {error.strerror}") from error
    except ValueError as error:
        raise SurestepError(f"{source} is not JSON: {error}") from error
    if not isinstance(records, list) or not records:
        raise SurestepError(f'{source} must hold a list like [{{"file_path": "a.mp4"}}]')
    entries = [_entry(record, f"entry {at} of {source}", settings) for at, record in enumerate(records, 1)]
    checked = entries[:: max(1, len(entries) // _SPOT_CHECKS)]
    missing = [entry.path for entry in checked if not os.path.isfile(entry.path)]
    if 2 * len(missing) > len(checked):
        root = f"data_root is {settings.data_root}" if settings.data_root else "data_root is not set"
        raise SurestepError(f"most files of {source} do not exist, such as {missing[0]}; {root}")
    return entries


def _entry(record: Any, where: str, settings: ClipSettings) -> Entry:
    if not isinstance(record, dict) or not isinstance(record.get("file_path"), str):
        raise SurestepError(f"{where} has no file_path")
    path, media = (
        os.path.join(settings.data_root or "", record["file_path"]),
        str(record.get("type") or "").lower(),
    )
    if media not in ("video", "image", ""):
        raise SurestepError(f"{where} has the type {media}, which is neither video nor image")
    return Entry(path, media == "video" if media else Path(path).suffix.lower() not in _IMAGES)
