"""Our entries in Triton's cache. Triton names each after all that it depends on, so none can be stale."""

import json
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from surestep.utils.files import replacing

# By folder and file name.
Entries = Mapping[str, Mapping[str, bytes]]
_GROUP = "__grp__"
# The C modules through which Triton loads and launches kernels.
_HELPERS = ("__triton_launcher", "cuda_utils")
_SAFE_NAME = re.compile(r"\w[\w.-]*")


def collect() -> Entries:
    """Without the intermediate forms, which Triton keeps only for debugging."""
    root, kernels, entries = _cache_folder(), _kernel_names(), {}
    for folder in sorted(root.glob("*/")) if root else ():
        files = [file for name in _HELPERS for file in folder.glob(f"{name}.*")]
        for group in folder.glob(f"{_GROUP}*.json"):  # Triton writes it last.
            if (name := group.stem.removeprefix(_GROUP)) in kernels:
                files += [folder / f"{name}.json", folder / f"{name}.cubin"]
        if files and all(map(Path.is_file, files)):
            entries[folder.name] = {file.name: file.read_bytes() for file in files}
    return entries


def install(entries: Entries) -> None:
    """An entry that is there already stays."""
    for name in (name for folder, files in entries.items() for name in (folder, *files)):
        if not _SAFE_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is no name for a file")
    if not entries or (root := _cache_folder()) is None:
        return
    for name, files in entries.items():
        folder = root / name
        paths = json.dumps({"child_paths": {file: str(folder / file) for file in files}}).encode()
        groups = {f"{_GROUP}{file}": paths for file in files if file.endswith(".json")}
        for file, contents in {**files, **groups}.items():
            if not (folder / file).exists():
                with replacing(folder / file, is_shared=True) as partial:
                    partial.write_bytes(contents)


def _kernel_names() -> set[str]:
    """From the source, since importing the kernels needs the Triton that they were written for."""
    sources = (file.read_text("utf-8") for file in Path(__file__).parents[1].glob("kernels/*.py"))
    return {name for source in sources for name in re.findall(r"(?m)^def (\w+_kernel)\(", source)}


def _cache_folder() -> Path | None:
    try:
        return Path(import_module("triton.knobs").cache.dir).absolute()
    except ImportError:
        return None
