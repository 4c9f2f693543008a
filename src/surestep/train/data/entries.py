"""The files of a data set: those in a JSON list, or those in a folder."""

import os
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError
from surestep.train.config.nesting import parse_json
from surestep.train.config.settings import ClipSettings

Log = Callable[[str], None]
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


def find_entries(
    train: ClipSettings, validation: ClipSettings | None, log: Log = print, images_only: bool = False
) -> tuple[list[Entry], list[Entry]]:
    """For training and for validation."""
    if Path(train.data_json_path).is_dir() and validation is train:
        return _hold_out(_in_folder(Path(train.data_json_path), log, images_only))
    entries, others = _listed(train, log), _listed(validation, log) if validation else []
    return entries, list(dict.fromkeys(others[:_VALIDATION_ENDS] + others[-_VALIDATION_ENDS:]))


def describe_entries(entries: list[Entry], settings: ClipSettings) -> str:
    """It changes with the files' names and order, but not when their folder moves."""
    is_folder = Path(settings.data_json_path).is_dir()
    root = os.path.join(Path(settings.data_json_path) if is_folder else settings.data_root or "", "")
    names = os.fsencode("\0".join(entry.path.removeprefix(root) for entry in entries))
    return f"{len(entries):,} files (checksum {zlib.crc32(names):08x})"


def clip_shapes(entries: list[Entry], settings: ClipSettings) -> dict[tuple[int, int], str]:
    """The frames and side of each kind of clip, and the settings that give them."""
    video, image = (settings.video_len, settings.video_size), (1, settings.size)
    keys = {video: "video_len {} and video_size {}".format(*video), image: f"size {settings.size}"}
    return {shape: keys[shape] for shape in {video if entry.is_video else image for entry in entries}}


def _in_folder(folder: Path, log: Log, images_only: bool = False) -> list[Entry]:
    suffixes, kind = (_IMAGES, "image") if images_only else (_IMAGES | _VIDEOS, "video or image")
    entries, visited = [], set()
    skipped: dict[str, list[str]] = defaultdict(list)

    def note_unreadable(error: OSError) -> None:
        skipped["unreadable folders"].append(error.filename)

    for parent, folders, names in os.walk(folder, onerror=note_unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            skipped["folders that another path already leads to"].append(parent)
            folders.clear()
            continue
        visited.add(real)
        for hidden in sorted(name for name in (*folders, *names) if name.startswith(".")):
            skipped["hidden files and folders"].append(os.path.join(parent, hidden))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            path, suffix = os.path.join(parent, name), Path(name).suffix.lower()
            if not os.path.isfile(path):
                skipped["broken links and special files"].append(path)
            elif suffix not in suffixes:
                skipped[f"files without a known {kind} extension"].append(path)
            else:
                entries.append(Entry(path, suffix in _VIDEOS))
    for what, paths in skipped.items():
        log(f"Skipping {what}: {len(paths):,}, such as {paths[0]!r}.")
    if not entries:
        raise SurestepError(f"there is no {kind} in {folder}")
    return entries


def _hold_out(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """By a hash of the name, so that the choice is spread over the folder and outlasts most changes to it."""
    count = min(_MAX_HELD_OUT, max(1, len(entries) // _HOLD_OUT_ONE_IN), len(entries) - 1)
    held = sorted(entries, key=lambda entry: zlib.crc32(os.fsencode(Path(entry.path).name)))[:count]
    return [entry for entry in entries if entry not in held], held


def _listed(settings: ClipSettings, log: Log) -> list[Entry]:
    source = settings.data_json_path
    if Path(source).is_dir():
        return _in_folder(Path(source), log)
    try:
        records = parse_json(Path(source).read_bytes())
    except OSError as error:
        raise SurestepError(f"cannot read {source}: {error.strerror}") from error
    except ValueError as error:
        raise SurestepError(f"{source} is not JSON that surestep can read: {error}") from error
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
        os.path.join(settings.data_root or "", os.path.expanduser(record["file_path"])),
        str(record.get("type") or "").lower(),
    )
    if media not in ("video", "image", ""):
        raise SurestepError(f"{where} has the type {media}, which is neither video nor image")
    return Entry(path, media == "video" if media else Path(path).suffix.lower() not in _IMAGES)
