"""Name output files, and check that they can be written before the long work that fills them."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from surestep.errors import SurestepError
from surestep.generation.messages import Field, RequestError, shorten
from surestep.generation.request import require_range

IMAGE_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
VIDEO_SUFFIX = ".mp4"


@dataclass(frozen=True)
class Output:
    """How results are written."""

    # For files that the user does not name.
    format: str | None = None
    quality: int | None = None
    # A numbered file for each image or video, in place of a grid.
    separate: bool = False

    def __post_init__(self) -> None:
        require_range("quality", self.quality, 0, 100)
        if self.format is not None and f".{self.format}" not in (*IMAGE_FORMATS, VIDEO_SUFFIX):
            raise RequestError(
                Field("format"), f" must be png, jpeg, webp or mp4, not {shorten(self.format)}"
            )

    def suffix_for(self, makes_video: bool) -> str:
        suffix = f".{self.format}" if self.format else VIDEO_SUFFIX if makes_video else ".png"
        if (suffix == VIDEO_SUFFIX) != makes_video:
            made = "videos" if makes_video else "images"
            raise RequestError(Field("format"), f" cannot be {self.format}: this model makes {made}")
        return suffix

    def paths(self, path: Path, count: int) -> list[Path]:
        return [path.with_stem(f"{path.stem}-{n}") for n in range(1, count + 1)] if self.separate else [path]


def require_output(path: Path, makes_video: bool) -> None:
    if makes_video and path.suffix.lower() != VIDEO_SUFFIX:
        raise SurestepError(f"cannot write {path}: this model makes a video; name an .mp4 file")
    if not makes_video and path.suffix.lower() not in IMAGE_FORMATS:
        raise SurestepError(f"cannot write {path}: this model makes images; name a .png, .jpg or .webp file")
    require_writable(path)
    if path.exists() and not path.is_file():
        raise SurestepError(f"cannot write {path}: it is not a regular file")


def require_writable(path: Path) -> None:
    """Raise `SurestepError` unless a file can be written at `path`. Nothing is created or changed."""
    try:
        if path.is_dir():
            raise SurestepError(f"cannot write {path}: it is a folder; name a file")
        if not path.parent.is_dir():
            raise SurestepError(f"cannot write {path}: there is no folder {path.parent}")
        # Really open something: permission bits say nothing of read-only mounts and network drives.
        if path.is_file():
            os.close(os.open(path, os.O_WRONLY))
        if path.is_file() or not path.exists():  # A file is replaced by another from its folder.
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise SurestepError(f"cannot write {path}: {error.strerror}") from error
