"""Build the VAE and load its starting weights. Nothing that a file names is imported or run."""

import pickle
import re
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
from surestep.recompute.patches import why_unsupported
from surestep.train.capacity import Capacity
from surestep.train.config.folders import WEIGHTS_NAME, WEIGHTS_NAMES, read_config
from surestep.train.config.sections import check_number
from surestep.train.config.settings import ModelSettings
from surestep.train.config.targets import is_config_of

# The names that attention's layers had in early diffusers, and still have in SD's VAEs.
_OLD_NAME = re.compile(r"(?<=\.attentions\.0\.)(query|key|value|proj_attn)(?=\.)")
_NEW_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
# Building or tracing a model takes time in proportion to these.
_COUNTS = dict.fromkeys(
    ("layers_per_block", "num_res_blocks", "temporal_compression_ratio", "patch_size"), (1, 64)
)


class _Inert:
    """Stands in for every class and function that a pickle names, such as Lightning's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_pickle(path: Path, verify: bool) -> Any:
    """`verify` reads the whole file to check its CRCs, which torch writes but never checks."""
    is_archive = zipfile.is_zipfile(path)
    if verify and is_archive:
        with zipfile.ZipFile(path) as archive:
            # With `set_crc32_options(False)`, torch writes zeros.
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"it is damaged: {damaged} fails its CRC check")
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
        is_pickle = path.suffix != ".safetensors"
        held: Any = read_pickle(path, verify=True) if is_pickle else safetensors.torch.load_file(path)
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
        path = next((path / name for name in WEIGHTS_NAMES if (path / name).is_file()), path / WEIGHTS_NAME)
    tensors, beside = read_tensors(path), path.with_name("config.json")
    config = read_config(beside) if beside.is_file() else {}
    return tensors, config if is_config_of(settings.class_name, config) else {}


def build_vae(
    settings: ModelSettings, tensors: Mapping[str, Tensor], source_config: dict[str, Any], capacity: Capacity
) -> Any:
    classes = {cls.__name__: cls for cls in FAMILIES}
    if settings.class_name not in classes:
        raise SurestepError(f"surestep cannot train {settings.class_name}; it trains {', '.join(classes)}")
    cls = classes[settings.class_name]
    config = settings.defaults | source_config | settings.architecture
    if (activation := config.get("act_fn", "silu")) not in ("silu", "swish"):
        raise SurestepError(f"surestep trains only VAEs with act_fn=silu, not {activation}")
    if settings.class_name == "AutoencoderKLMagvit" and not config.get("spatial_group_norm", True):
        raise SurestepError(
            "AutoencoderKLMagvit needs spatial_group_norm=true; for others, pass a config with -b"
        )
    parameters = signature(cls).parameters
    arguments = {key: value for key, value in config.items() if key in parameters}
    for key, value in arguments.items():
        where = f"model.params.{key}" if key in settings.architecture else f"{key} in config.json"
        _check_argument(where, key, value, parameters[key].default)
    try:
        with torch.device("meta"):
            vae = cls(**arguments)
    except Exception as error:
        raise SurestepError(
            f"cannot build {settings.class_name} from model.params: {one_line(error)}"
        ) from error
    if FAMILIES[cls].is_for_images and (reason := why_unsupported(vae.eval(), FAMILIES[cls])):
        raise SurestepError(f"surestep cannot train this {settings.class_name}: it {reason}")
    capacity.require(
        sum(weight.nbytes for weight in vae.parameters()), "the weights that model.params describes"
    )
    if settings.weights:
        own = {
            _OLD_NAME.sub(lambda old: _NEW_NAMES[old[0]], name): tensor
            for name, tensor in tensors.items()
            if not name.startswith("loss.")
        }
        require_match(vae, own, settings.weights)
        vae.to_empty(device="cpu").load_state_dict(own)
    else:
        with torch.device("cpu"):
            vae = cls(**arguments)
    for name, weight in vae.named_parameters():
        in_encoder = name.startswith(("encoder.", "quant_conv."))
        weight.requires_grad_(settings.trains_encoder if in_encoder else settings.trains_decoder)
    return vae.eval()


def _check_argument(name: str, key: str, value: Any, default: Any) -> None:
    """The classes check nothing, so a wrong value would fail far from its key, or not at all."""
    example = default[0] if isinstance(default, list | tuple) and default else default
    if value is None or isinstance(example, str):
        return
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(example, bool) and item not in (True, False):
            raise SurestepError(f"{name} must be true or false, not {item!r}")
        check_number(name, item, *_COUNTS.get(key, ()))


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
