"""`save_warmup` and `load_warmup`, and their file: a ZIP of `surestep.json` and `kernels/FOLDER/FILE`."""

import json
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

from surestep.errors import SurestepError, one_line
from surestep.runtime.support import why_unsupported
from surestep.utils.files import replacing
from surestep.utils.names import parts_of
from surestep.warmup import kernel_cache

WARMUP_FORMAT = 1
_MANIFEST = "surestep.json"


def save_warmup(target: Any, path: str | os.PathLike[str]) -> None:
    """Store the compiled kernels and the sizes that `target` has seen. The file holds no weights."""
    parts_of(target)
    manifest: dict[str, Any] = {"format": WARMUP_FORMAT, "calls": {}}
    if not why_unsupported():
        from surestep.warmup import calls

        manifest["calls"] = calls.collect(target)
    with (
        replacing(Path(path), is_shared=True) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for folder, files in kernel_cache.collect().items():
            for name, contents in files.items():
                archive.writestr(f"kernels/{folder}/{name}", contents)


def load_warmup(target: Any, path: str | os.PathLike[str], *, run: bool = True) -> bool:
    """Put a file's kernels into Triton's cache and, with `run`, call the accelerated models at its sizes.

    A file that cannot be used gets a warning, and the answer is False. Kernels are code: trust the file.
    """
    parts_of(target)
    try:
        manifest, kernels = _read(Path(path))
        kernel_cache.install(kernels)
        if run and not why_unsupported():
            from surestep.warmup import calls

            calls.repeat(target, manifest["calls"])
    except Exception as error:  # Whatever is wrong with it, starting without it works.
        cause = error if isinstance(error, SurestepError) else one_line(error)
        warnings.warn(f"surestep starts without {path}: {cause}", stacklevel=2)
        return False
    return True


def _read(path: Path) -> tuple[dict[str, Any], kernel_cache.Entries]:
    """All of it, so that a damaged file is noticed before any of it is used."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file) or _MANIFEST not in (archive := zipfile.ZipFile(file)).namelist():
            raise SurestepError("it is damaged, or another program wrote it. Save it again")
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] > WARMUP_FORMAT:
            raise SurestepError(f"it has format {manifest['format']}, which needs a newer surestep")
        kernels: dict[str, dict[str, bytes]] = {}
        for member in archive.namelist():
            if member.startswith("kernels/"):
                _, folder, name = member.split("/")
                kernels.setdefault(folder, {})[name] = archive.read(member)
    return manifest, kernels
