"""A VAE's folder, on disk or on the Hub."""

from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from surestep.errors import SurestepError
from surestep.generation.hub import fetch
from surestep.train.config.nesting import parse_json

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
# In order of preference.
WEIGHTS_NAMES = (WEIGHTS_NAME, "diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.bin")
_INDEX = "model_index.json"


def find_vae(model: str) -> Path:
    """People name the pipeline as often as its VAE. Of one on the Hub, only the VAE is downloaded."""
    is_local = Path(model).exists()
    root = Path(model) if is_local else _download(model, _INDEX, "config.json", "vae/config.json")
    prefix = "vae/" if (root / _INDEX).is_file() else ""
    if not is_local and (root / prefix / "config.json").is_file():
        for name in WEIGHTS_NAMES:
            if (_download(model, prefix + name) / prefix / name).is_file():
                break
    return root / prefix


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(parse_json(path.read_bytes()))
    except OSError as error:
        raise SurestepError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise SurestepError(f"{path} is not a valid model config: {error}") from error


def _download(model: str, *names: str) -> Path:
    download = partial(huggingface_hub.snapshot_download, model, allow_patterns=list(names))
    return Path(fetch(download, f"no model {model}: it is not a folder"))
