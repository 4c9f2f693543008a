"""The record of which job made which files in a folder, and of the jobs that failed."""

import json
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError, one_line
from surestep.utils.files import replacing

MANIFEST_NAME = "surestep-manifest.json"
MANIFEST_FORMAT = 1


class Status(Enum):
    WRITTEN = "written"
    SKIPPED = "already there"
    FAILED = "failed"


class JobResult(NamedTuple):
    place: str
    status: Status
    paths: tuple[Path, ...] = ()
    settings: dict[str, Any] | None = None
    error: str | None = None


class Manifest:
    """It keeps what earlier runs recorded, as long as their files are there."""

    def __init__(self, folder: Path) -> None:
        self._path = path = folder / MANIFEST_NAME
        self._earlier: dict[str, dict[str, Any]] = {}
        if not path.exists():
            return
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > MANIFEST_FORMAT:
                raise SurestepError(
                    f"{path} is a manifest in format {content['format']}, and this surestep reads up to "
                    f"format {MANIFEST_FORMAT}: install a newer surestep"
                )
            self._earlier = {str(job["files"][0]): job for job in content["jobs"] if "files" in job}
        except (OSError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise SurestepError(f"{path} is damaged; delete it. {one_line(error)}") from error

    def write(self, results: list[JobResult]) -> None:
        earlier = dict(self._earlier)
        jobs: list[dict[str, Any]] = []
        for result in results:
            if result.status is Status.FAILED:
                jobs.append({"job": result.place, "error": result.error})
                continue
            job = {"job": None, "files": [path.name for path in result.paths], "settings": result.settings}
            before = earlier.pop(result.paths[0].name, job)
            jobs.append((before if result.status is Status.SKIPPED else job) | {"job": result.place})
        others = [job | {"job": None} for name, job in earlier.items() if (self._path.parent / name).exists()]
        text = json.dumps({"format": MANIFEST_FORMAT, "jobs": others + jobs}, indent=1, ensure_ascii=False)
        with replacing(self._path, is_shared=True) as partial:
            # In a JSON string, this escape of an undecodable byte is valid.
            partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
