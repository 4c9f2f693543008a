"""What a run leaves behind: checkpoints to resume from, and a diffusers folder to use."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from surestep.errors import SurestepError, one_line
from surestep.train.config.folders import WEIGHTS_NAME
from surestep.train.weights import read_pickle
from surestep.utils.files import replacing

CHECKPOINT_FORMAT = 1


def list_checkpoints(run: Path) -> list[Path]:
    """From the oldest step to the newest."""
    matches = ((re.fullmatch(r"step=(\d+)\.ckpt", path.name), path) for path in run.glob("checkpoints/*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def save_checkpoint(run: Path, step: int, contents: dict[str, Any], keep: int) -> Path:
    """Older ones go only once this one is whole. With a `keep` below zero, none does."""
    path = run / "checkpoints" / f"step={step:08}.ckpt"
    # Through a file of Python's, since torch's own writer hides what the system said about a failure.
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({"surestep_format": CHECKPOINT_FORMAT, "global_step": step, **contents}, file)
    if keep >= 0:
        for old in list_checkpoints(run)[: -max(1, keep)]:
            old.unlink()
    return path


def newest_readable(run: Path, log: Callable[[str], None]) -> Path | None:
    """A damaged checkpoint is set aside if an older one is whole. If none is, that is an error."""
    damaged: list[Path] = []
    for path in reversed(list_checkpoints(run)):
        try:
            read_pickle(path, verify=True)
        except Exception:
            damaged.append(path)
            continue
        for other in damaged:
            log(f"{other} is damaged; renamed to {other.rename(other.with_suffix('.damaged')).name}.")
        return path
    if damaged:
        raise SurestepError(
            f"every checkpoint in {run} is damaged; restore one, or omit --resume to start a new run"
        )
    return None


def read_checkpoint(path: Path, verify: bool = False) -> dict[str, Any]:
    try:
        saved = read_pickle(path, verify)
    except Exception as error:
        raise SurestepError(f"cannot resume from {path}: {one_line(error)[:160]}") from error
    if not isinstance(saved, dict) or "surestep_format" not in saved:
        raise SurestepError(
            f"{path} is not a surestep checkpoint; to start from its weights, make it model.params.ckpt_path"
        )
    if saved["surestep_format"] > CHECKPOINT_FORMAT:
        raise SurestepError(f"{path} has format {saved['surestep_format']}, which needs a newer surestep")
    return saved


def export(folder: Path, vae: Any, weights: Mapping[str, Tensor], source_config: dict[str, Any]) -> None:
    """The source's config keeps what only other programs read."""
    config = source_config | json.loads(vae.to_json_string())
    with replacing(folder / WEIGHTS_NAME) as partial:
        tensors = {name: weight.detach().cpu().contiguous() for name, weight in weights.items()}
        safetensors.torch.save_file(tensors, partial, {"format": "pt"})
    with replacing(folder / "config.json") as partial:
        partial.write_text(json.dumps(config, indent=2) + "\n")
