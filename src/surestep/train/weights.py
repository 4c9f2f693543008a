"""Build the VAE and load its starting weights. Nothing that a file names is imported or run."""

import pickle
import zipfile
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from surestep.errors import SurestepError, one_line
from surestep.recompute.families import FAMILIES
from surestep.train.config.settings import ModelSettings
from surestep.train.config.targets import read_config

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
_NAMES_IN_A_FOLDER = (WEIGHTS_NAME, "diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.bin")


class _Inert:
    """Stands in for every class and function that a pickle names, such as Lightning's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_pickle(path: Path) -> Any:
    is_archive = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    try:
        with torch.serialization.safe_globals([(_Inert, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except pickle.UnpicklingError as error:  # torch's own message advises running what the file holds.
        raise ValueError("it is not a checkpoint that can be read without running code") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise SurestepError(f"there is no file {path}")
    try:
        held: Any = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_pickle(path)
        return {
            name: value for name, value in held.get("state_dict", held).items() if isinstance(value, Tensor)
        }
    except Exception as error:
        raise SurestepError(f"cannot read weights from {path}: {one_line(error)[:160]}") from error


def read_start(settings: ModelSettings) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The starting weights, and the config.json beside them if it is this class's."""
    if settings.weights is None:
        return {}, {}
    path = Path(settings.weights)
    if path.is_dir():
        path = next(
            (path / name for name in _NAMES_IN_A_FOLDER if (path / name).is_file()), path / WEIGHTS_NAME
        )
    tensors, beside = read_tensors(path), path.with_name("config.json")
    config = read_config(beside) if beside.is_file() else {}
    return tensors, config if config.get("_class_name") == settings.class_name else {}


def build_vae(settings: ModelSettings, tensors: Mapping[str, Tensor], source_config: dict[str, Any]) -> Any:
    classes = {cls.__name__: cls for cls in FAMILIES}
    if settings.class_name not in classes:
        raise SurestepError(f"surestep cannot train {settings.class_name}; it trains {', '.join(classes)}")
    cls = classes[settings.class_name]
    config = settings.defaults | source_config | settings.architecture
    activation, is_spatial = config.get("act_fn", "silu"), config.get("spatial_group_norm", True)
    if activation not in ("silu", "swish") or not is_spatial:
        raise SurestepError(
            "surestep trains only VAEs with act_fn=silu and, for Magvit, spatial_group_norm=true, got "
            f"act_fn={activation} and spatial_group_norm={is_spatial}"
        )
    try:
        with torch.device("meta" if settings.weights else "cpu"):
            vae = cls(**{key: value for key, value in config.items() if key in signature(cls).parameters})
    except Exception as error:
        raise SurestepError(
            f"cannot build {settings.class_name} from model.params: {one_line(error)}"
        ) from error
    if settings.weights:
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith("loss.")}
        require_match(vae, own, settings.weights)
        vae.to_empty(device="cpu").load_state_dict(own)
    for name, weight in vae.named_parameters():
        in_encoder = name.startswith(("encoder.", "quant_conv."))
        weight.requires_grad_(settings.trains_encoder if in_encoder else settings.trains_decoder)
    return vae.eval()


def require_match(vae: Any, tensors: Mapping[str, Tensor], source: object) -> None:
    expected = vae.state_dict()
    reshaped = [
        f"{name}, {list(tensors[name].shape)} instead of {list(weight.shape)}"
        for name, weight in expected.items()
        if name in tensors and tensors[name].shape != weight.shape
    ]
    faults = {
        "missing": [name for name in expected if name not in tensors],
        "unknown": [name for name in tensors if name not in expected],
        "with the wrong shape": reshaped,
    }
    if found := [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]:
        raise SurestepError(
            f"the weights in {source} do not match this {type(vae).__name__}: {'; '.join(found)}"
        )
