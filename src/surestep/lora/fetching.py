"""Get a file's tensors as they were saved, with PEFT's settings.

diffusers' `lora_state_dict` would drop DoRA's magnitudes, and whatever its converters have no place for. What
it reads files with is private, and changes between releases.
"""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch

from surestep.errors import SurestepError
from surestep.lora.layers import PEFT_PREFIX
from surestep.lora.options import Options

_USUAL_STEM = "pytorch_lora_weights"
# Training scripts leave such files beside the LoRA.
_TRAINING_STATE = ("scheduler", "optimizer", "checkpoint")


def fetch(pipe: Any, source: Any, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(source, Mapping):
        return dict(source), {}
    path = _locate(Path(source), **options.fetching)
    tensors, header = _read(path)
    config = path.with_name("adapter_config.json")
    if any(key.startswith(PEFT_PREFIX) for key in tensors) and config.is_file():
        return tensors, json.loads(config.read_bytes())
    if settings := json.loads(header.get("lora_adapter_metadata") or "{}"):
        return tensors, settings
    # MiniMax-H3's files may have one alpha for all layers in their header.
    has_alphas = any(key.endswith(".alpha") for key in tensors)
    if hasattr(pipe, "transformer_ref_name") and "alpha" in header and not has_alphas:
        return tensors, {"lora_alpha": float(header["alpha"])}
    return tensors, {}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    if path.suffix.lower() not in (".safetensors", ".sft"):
        return torch.load(path, map_location="cpu", weights_only=True), {}
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def _locate(
    source: Path,
    weight_name: str | None = None,
    subfolder: str | None = None,
    use_safetensors: bool | None = None,
    **hub_options: Any,
) -> Path:
    """`source` is a file, a folder, or a name on the Hub."""
    if source.is_file():
        return source
    suffixes = {None: (".safetensors", ".bin"), True: (".safetensors",), False: (".bin",)}[use_safetensors]
    if source.is_dir():
        for folder in (source, source / (subfolder or "")):
            name = weight_name or _choose([file.name for file in folder.glob("*")], suffixes)
            if name and (folder / name).is_file():
                return folder / name
        raise SurestepError(f"the folder has no {weight_name or ' or '.join(suffixes) + ' file'}")
    if source.is_absolute():
        raise SurestepError("there is no such file")
    repository = source.as_posix()
    if weight_name is None:
        if hub_options.get("local_files_only"):
            raise SurestepError("local_files_only needs a weight_name, since the Hub cannot be asked for it")
        access = {name: hub_options.get(name) for name in ("revision", "token")}
        files, prefix = (
            huggingface_hub.list_repo_files(repository, **access),
            f"{subfolder}/" * bool(subfolder),
        )
        weight_name = _choose(
            [name.removeprefix(prefix) for name in files if name.startswith(prefix)], suffixes
        )
        if weight_name is None:
            raise SurestepError(f"the repository has no {' or '.join(suffixes)} file")
    return Path(huggingface_hub.hf_hub_download(repository, weight_name, subfolder=subfolder, **hub_options))


def _choose(names: list[str], suffixes: tuple[str, ...]) -> str | None:
    """The file that `load_lora_weights` would take."""
    names = [name for name in names if not any(word in name for word in _TRAINING_STATE)]
    for suffix in suffixes:
        found = [name for name in names if name.endswith(suffix)]
        if found := [name for name in found if name.endswith(_USUAL_STEM + suffix)] or found:
            if len(found) > 1:
                warnings.warn(
                    f"surestep: loading {found[0]}, one of {len(found)} LoRA files; choose with weight_name",
                    stacklevel=1,
                )
            return found[0]
    return None
