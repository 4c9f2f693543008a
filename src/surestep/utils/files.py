"""Reading and writing files that several commands share."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from surestep.errors import SurestepError


def open_image(path: str | Path) -> Any:
    """As RGB, with its EXIF rotation applied and a white background where it is transparent."""
    import numpy as np
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Converting would clip these to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or "it is not an image, or is damaged or too large"
        raise SurestepError(f"cannot read {path}: {reason}") from error


@contextmanager
def replacing(path: Path, is_shared: bool = False) -> Iterator[Path]:
    """Write `path` atomically: yields a temporary path, which then replaces it."""
    # A fixed name keeps crashes from piling up files, but is unsafe if other processes write there too.
    partial = path.parent / (f".partial-{uuid.uuid4()}" if is_shared else ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        _flush(partial)
        partial.replace(path)
        with suppress(OSError):  # Not every system can flush a folder.
            _flush(path.parent)
    except Exception as error:
        with suppress(OSError):
            partial.unlink()
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise SurestepError(f"cannot write {path}: {getattr(cause, 'strerror', None) or cause}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
