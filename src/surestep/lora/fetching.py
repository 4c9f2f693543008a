"""Get a file's tensors as they were saved, with PEFT's settings. diffusers finds or downloads the file."""

import inspect
import json
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from surestep.errors import SurestepError
from surestep.lora.layers import PEFT_PREFIX
from surestep.lora.options import FETCHING, Options

_BASE = "diffusers.loaders.lora_base"


def fetch(pipe: Any, source: Any, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(source, Mapping):
        return dict(source), {}
    folder, fetching = Path(source), options.fetching
    if folder.is_file():
        folder, fetching = folder.parent, fetching | {"weight_name": folder.name}
    elif folder.is_absolute() and not folder.exists():
        raise SurestepError("there is no such file")
    if str(fetching.get("weight_name")).endswith(".safetensors"):
        fetching = {"use_safetensors": True} | fetching  # Or a damaged file is tried as a pickle.
    # `lora_state_dict` would drop DoRA's magnitudes, and whatever its converters have no place for.
    owner = import_module(_BASE) if find_spec(_BASE) else None
    read = getattr(owner, "_fetch_state_dict", None) or getattr(pipe, "_fetch_state_dict", None)
    settings: dict[str, Any] = {}
    if read is None:
        tensors = _read_converted(pipe, folder.as_posix(), fetching, options.unet_config)
    else:
        tensors, settings = _read(pipe, read, folder.as_posix(), fetching)
    config = folder / (fetching.get("subfolder") or "") / "adapter_config.json"
    if any(key.startswith(PEFT_PREFIX) for key in tensors) and config.is_file():
        settings = json.loads(config.read_bytes())
    return tensors, settings


def _read(pipe: Any, read: Any, source: str, fetching: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    arguments = dict.fromkeys(FETCHING) | {"force_download": False} | fetching
    if allow_pickle := arguments["use_safetensors"] is None:
        arguments["use_safetensors"] = True
    if "return_file_metadata" in inspect.signature(read).parameters:
        arguments["return_file_metadata"] = True
    result = read(source, **arguments, user_agent={"framework": "pytorch"}, allow_pickle=allow_pickle)
    # How much follows the tensors depends on diffusers' release.
    tensors, *rest = result if isinstance(result, tuple) else (result,)
    settings, header = [*(it or {} for it in rest), {}, {}][:2]
    # MiniMax-H3's files may have one alpha for all layers in their header.
    if not settings and hasattr(pipe, "transformer_ref_name") and "alpha" in header:
        has_alphas = any(key.endswith(".alpha") for key in tensors)
        settings = {} if has_alphas else {"lora_alpha": float(header["alpha"])}
    return tensors, settings


def _read_converted(pipe: Any, source: str, fetching: dict[str, Any], unet_config: Any) -> dict[str, Any]:
    """Before 0.30, diffusers cannot fetch a file without converting it."""
    if "token" in fetching:
        fetching = fetching | {"use_auth_token": fetching["token"]}
    tensors, alphas = pipe.lora_state_dict(source, **fetching, unet_config=unet_config)
    if any(key.endswith(".lora_magnitude_vector.weight") for key in tensors):
        raise SurestepError("diffusers before 0.30 loses the axis of a DoRA's magnitudes; upgrade it")
    return tensors | (alphas or {})
