"""Read from a local folder or from the Hub, and choose which variant of the weights to fetch."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from os.path import exists
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import utils

from surestep.errors import SurestepError, one_line

_WEIGHTS = re.compile(r"(.*/|)[^./]+(?:\.(\w+?))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)")


def fetch(download: Callable[..., Any], problem: str) -> Any:
    """Use the local cache whatever the Hub's error is. The libraries do so only for some errors."""
    try:
        return download()
    except Exception as error:  # The Hub's errors have no base in common.
        with suppress(Exception):
            return download(local_files_only=True)
        raise SurestepError(f"{problem}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    """The libraries wrap the cause in errors that only say that a file is missing."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    for each in chain:
        if isinstance(each, utils.GatedRepoError):
            return "it is gated; accept its terms on the Hub, and log in with `hf auth login`"
        if isinstance(each, utils.RepositoryNotFoundError):
            return "it is neither a folder nor on the Hub; if it is private, log in with `hf auth login`"
        if isinstance(each, utils.HFValidationError):
            return "there is no such file or folder"
    return f"the download failed with {one_line(chain[-1])}"


def find(repository: str, *names: str) -> Path | None:
    """The first of these files that a folder or a repository on the Hub has."""
    if exists(repository):
        return next((path for name in names if (path := Path(repository, name)).is_file()), None)
    failures = []
    for name in names:
        try:
            return Path(
                fetch(partial(huggingface_hub.hf_hub_download, repository, name), f"no model {repository}")
            )
        except SurestepError as error:
            failures.append(error)
    for failure in failures:
        cause = failure.__cause__
        if not isinstance(cause, utils.EntryNotFoundError) or isinstance(
            cause, utils.LocalEntryNotFoundError
        ):
            raise failure
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, RecursionError, TypeError, ValueError) as error:
        raise SurestepError(f"cannot read {path}: {one_line(error)}") from error


def choose_variant(repository: str, folder: Path, parts: Iterable[str], dtype: str) -> str | None:
    """`folder` is the repository, or as much of it as is cached. `parts` are the subfolders that matter."""
    prefixes = [f"{part}/" if part else "" for part in parts]
    at_hand = _variants([it + path.name for it in prefixes for path in (folder / it).glob("*")], prefixes)
    offered = at_hand
    if not exists(repository):
        with suppress(Exception):  # The download will say what is wrong, unless the cache serves it.
            offered = _variants(huggingface_hub.list_repo_files(repository), prefixes)
    if all(None in at_hand.get(part, ()) for part in offered):
        return None
    lacking = [variants for variants in offered.values() if None not in variants]
    if lacking:
        return next((name for name in (dtype, "fp16", "bf16") if all(name in it for it in lacking)), None)
    return dtype if any(dtype in variants for variants in offered.values()) else None


def _variants(files: Iterable[str], prefixes: list[str]) -> dict[str, set[str | None]]:
    variants: dict[str, set[str | None]] = {}
    for match in filter(None, map(_WEIGHTS.fullmatch, files)):
        if match[1] in prefixes:
            variants.setdefault(match[1], set()).add(match[2])
    return variants
