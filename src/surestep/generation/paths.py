"""Checks that an output file can be written, before the long work that fills it."""

import os
import tempfile
from pathlib import Path

from surestep.errors import SurestepError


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
        elif not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise SurestepError(f"cannot write {path}: {error.strerror}") from error
