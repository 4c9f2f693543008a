"""Reading and writing files that several commands share."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from surestep.errors import SurestepError


def open_image(source: Any, name: str | None = None) -> Any:
    """As upright 8-bit sRGB, on white where it is transparent.

    `source` is a path, a binary file or a PIL image. `name` stands for it in a message.
    """
    from PIL import Image

    image = _read(source, name)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def open_mask(source: Any, name: str | None = None) -> Any:
    """In greys, with white for what is transparent. If nothing is, it has the image's own greys."""
    from PIL import ImageOps

    image = _read(source, name)
    # A stray pixel that is nearly opaque does not count.
    if image.mode == "RGBA" and (alpha := image.getchannel("A")).getextrema()[0] < 128:
        return ImageOps.invert(alpha)
    return image.convert("L")


def _read(source: Any, name: str | None) -> Any:
    from PIL import Image

    from surestep.utils.colours import to_srgb

    name = name or (str(source) if isinstance(source, str | Path) else "the image")
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
            image.load()
            return _upright(to_srgb(image), image)
    except SurestepError as error:
        raise SurestepError(f"cannot read {name}: {error}") from error
    except Exception as error:  # Pillow's parsers have no base error in common.
        reason = getattr(error, "strerror", None) or "it is not an image, or is damaged or too large"
        raise SurestepError(f"cannot read {name}: {reason}") from error


def _upright(image: Any, original: Any) -> Any:
    from PIL import ExifTags, ImageOps

    # Only the orientation is carried over, since Pillow fails on many a damaged tag.
    with suppress(Exception):
        image.getexif()[ExifTags.Base.Orientation] = original.getexif()[ExifTags.Base.Orientation]
    return ImageOps.exif_transpose(image)


@contextmanager
def replacing(path: Path, is_shared: bool = False) -> Iterator[Path]:
    """Write `path` atomically: yields a temporary path, which then replaces it."""
    # A fixed name keeps crashes from piling up files, but is unsafe if other processes write there too.
    partial = path.parent / (f".partial-{uuid.uuid4()}" if is_shared else ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        _flush(partial)
        with suppress(OSError):
            shutil.copymode(path, partial)
        partial.replace(path)
        with suppress(OSError):  # Not every system can flush a folder.
            _flush(path.parent)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if not isinstance(error, Exception):
            raise
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise SurestepError(f"cannot write {path}: {getattr(cause, 'strerror', None) or cause}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
