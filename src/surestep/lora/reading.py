"""From a LoRA file to the factors for each layer. diffusers fetches the file and converts its layout."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from surestep.errors import SurestepError, one_line
from surestep.runtime.names import join_names

_FACTOR = re.compile(r"(.+?)[._]lora(?:_linear_layer)?[._](?:(A|down)|B|up)(?:\.\w+)?\.weight")
_PEFT_PREFIX = "base_model.model."
# What diffusers' older layouts call a layer, and what the models do.
_OTHER_NAMES = {
    "to_q": ["q_proj"],
    "to_k": ["k_proj"],
    "to_v": ["v_proj"],
    "to_out": ["to_out.0", "out_proj"],
}
_serials = count()


class Factors(NamedTuple):
    """A layer's weight, as a matrix, changes by `gain * up @ down`."""

    down: Tensor
    up: Tensor
    gain: float
    # Of the adapter: later ones have higher numbers.
    serial: int


def read_adapter(pipe: Any, source: Any, options: dict[str, Any]) -> dict[nn.Module, Factors]:
    if not hasattr(pipe, "lora_state_dict"):
        raise SurestepError(f"diffusers loads no LoRAs for a {type(pipe).__name__}")
    try:
        return _by_layer(pipe, *_parse(pipe, source, options))
    except Exception as error:  # Parsers raise all sorts at a bad file.
        cause = error if isinstance(error, SurestepError) else one_line(error)
        what = "these tensors" if isinstance(source, Mapping) else source
        raise SurestepError(f"cannot load a LoRA from {what}: {cause}") from error


def _parse(pipe: Any, source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, float], dict[str, Any]]:
    """The tensors, the layers' alphas, and PEFT's settings."""
    if isinstance(source, Mapping):
        source, folder = dict(source), None  # diffusers empties what it is given.
    else:
        source = folder = Path(source)
        if source.is_file():
            options, folder = options | {"weight_name": source.name}, source.parent
        elif source.is_absolute() and not source.exists():
            raise SurestepError("there is no such file")
        source = folder.as_posix()
    if str(options.get("weight_name")).endswith(".safetensors"):
        options = {"use_safetensors": True} | options  # Or a damaged file is tried as a pickle.
    if getattr(pipe, "unet", None) is not None:
        options = {"unet_config": pipe.unet.config} | options
    result = pipe.lora_state_dict(source, **options, return_lora_metadata=True, return_alphas=True)
    # What follows the tensors depends on the pipeline and on diffusers' release.
    tensors, *others = result if isinstance(result, tuple) else (result,)
    extras = {key: value for other in others for key, value in (other or {}).items()}
    alphas = {key: value for key, value in extras.items() if key.endswith(".alpha")}
    alphas |= {key: tensors.pop(key).item() for key in list(tensors) if key.endswith(".alpha")}
    if any(key.startswith(_PEFT_PREFIX) for key in tensors):
        config = None if folder is None else folder / options.get("subfolder", "") / "adapter_config.json"
        if config is None or not config.is_file():
            raise SurestepError(
                "its strength is in an adapter_config.json, so it must be a local folder with one"
            )
        extras = json.loads(config.read_bytes())
    return tensors, alphas, extras


def _by_layer(
    pipe: Any, tensors: Mapping[str, Tensor], alphas: dict[str, float], settings: dict[str, Any]
) -> dict[nn.Module, Factors]:
    pairs: dict[str, dict[bool, Tensor]] = {}
    for key, tensor in tensors.items():
        if (match := _FACTOR.fullmatch(key)) is None:
            kind = "a DoRA's" if "magnitude" in key or "dora" in key else "no LoRA factor"
            raise SurestepError(f"{key} is {kind}, and cannot be merged")
        pairs.setdefault(match[1], {})[bool(match[2])] = tensor
    alphas = {_path_of_alpha(key): alpha for key, alpha in alphas.items()}
    if pairs.keys() - alphas.keys() and (strays := alphas.keys() - pairs.keys()):
        raise SurestepError(f"the alpha of {min(strays)} belongs to none of its factors")
    adapter, absent, serial = {}, set(), next(_serials)
    for path, pair in pairs.items():
        part, inner = _split(pipe, path)
        if getattr(pipe, part) is None:
            absent.add(part)
            continue
        layer = _find_layer(getattr(pipe, part), inner, path)
        if len(pair) < 2 or layer in adapter:
            raise SurestepError(f"{path} has {'one factor' if len(pair) < 2 else 'two pairs of factors'}")
        down, up = _fitted(pair[True], pair[False], layer, path)
        own = {key.removeprefix(f"{part}."): value for key, value in settings.items()}
        gain = alphas[path] / len(down) if path in alphas else _gain_in_peft(own, inner, len(down))
        if not (math.isfinite(gain) and down.isfinite().all() and up.isfinite().all()):
            raise SurestepError(f"{path} holds NaN or infinity")
        adapter[layer] = Factors(down, up, gain, serial)
    if not adapter:
        raise SurestepError("it has no factors for this pipeline")
    if absent:
        warnings.warn(
            f"surestep: the LoRA is also for {', '.join(sorted(absent))}, which is None", stacklevel=4
        )
    return adapter


def _path_of_alpha(key: str) -> str:
    """diffusers names some after their layer, and others after its first factor."""
    match = _FACTOR.fullmatch(key.removesuffix(".alpha"))
    return match[1] if match else key.removesuffix(".alpha")


def _split(pipe: Any, path: str) -> tuple[str, str]:
    """The pipeline's part and the name within it. With no part named, it is the denoiser."""
    first, _, rest = path.partition(".")
    if first in vars(pipe):
        return first, rest
    return "unet" if "unet" in vars(pipe) else "transformer", path.removeprefix(_PEFT_PREFIX)


def _find_layer(part: nn.Module, inner: str, path: str) -> nn.Module:
    # transformers 5 has no `text_model` within most text encoders.
    inner = inner.replace(".processor.", ".").removeprefix("text_model.")
    stem, _, last = inner.rpartition(".")
    for top, end in product(("", "text_model"), (last, *_OTHER_NAMES.get(last, ()))):
        try:
            layer = part.get_submodule(join_names(top, stem, end))
        except AttributeError:
            continue
        if isinstance(layer := getattr(layer, "base_layer", layer), nn.Linear | nn.Conv2d):
            return layer
    raise SurestepError(f"this pipeline has no linear or convolutional layer {path}")


def _fitted(down: Tensor, up: Tensor, layer: Any, path: str) -> tuple[Tensor, Tensor]:
    """As matrices: files disagree with models on which projections are 1×1 convolutions."""
    shape = layer.weight.shape
    if min(down.dim(), up.dim()) >= 2 and len(down):
        flat_down, flat_up = down.flatten(1), up.flatten(1)
        is_same_kind = down.dim() != len(shape) or down.shape[1:] == shape[1:]
        if is_same_kind and (*flat_up.shape, flat_down.shape[1]) == (shape[0], len(down), shape[1:].numel()):
            return flat_down, flat_up
    raise SurestepError(
        f"{path} has factors of {list(up.shape)} and {list(down.shape)}, for a weight of {list(shape)}: "
        "is it for another model?"
    )


def _gain_in_peft(settings: dict[str, Any], inner: str, rank: int) -> float:
    patterns = settings.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", inner))
    alpha = next(matching, settings.get("lora_alpha", rank))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
