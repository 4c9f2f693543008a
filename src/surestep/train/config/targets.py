"""The models that a YAML may name, and the class and arguments that their `params` stand for."""

import ast
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from surestep.errors import SurestepError
from surestep.train.config.folders import find_vae, read_config
from surestep.train.config.sections import Section, check_number
from surestep.train.config.settings import ModelSettings

_MODELS = "easyanimate.vae.ldm.models."
_OMNIGEN = "AutoencoderKLOmnigen"
_SHARED = ("in_channels", "out_channels", "act_fn", "norm_num_groups", "latent_channels", "layers_per_block")
_LISTS = ("down_block_types", "up_block_types", "block_out_channels")
Architecture = tuple[str, dict[str, Any], dict[str, Any]]


def read_model(model: Section, params: Section, folder: str | None) -> ModelSettings:
    """`folder` is `--model`, which may be a Hub name. It takes the place of the YAML's model and weights."""
    weights = params.get("ckpt_path")
    params.allow("monitor", "image_key", "mini_batch_encoder", "mini_batch_decoder")
    only_encoder, only_decoder = (_switch(params, f"train_{half}_only") for half in ("encoder", "decoder"))
    if only_encoder and only_decoder:
        raise SurestepError("train_encoder_only and train_decoder_only together leave nothing to train")
    target = model.get("target") if folder else model.need("target")
    if target is not None:
        if str(target) not in _TARGETS:
            raise SurestepError(f"surestep cannot train {target}; it trains {', '.join(_TARGETS)}")
        architecture = _TARGETS[target](params)
    if folder:
        weights = find_vae(folder)
        config = read_config(weights / "config.json")
        architecture = str(config.get("_class_name")), {}, {}
        if architecture[0] == "AutoencoderKL" and is_config_of(_OMNIGEN, config):
            raise SurestepError(
                f"{folder} is in EasyAnimate's own format, whose config.json does not say how to train it; "
                "pass EasyAnimate's YAML with -b, and name the weights in model.params.ckpt_path"
            )
    path = os.path.expanduser(str(weights)) if weights else None
    return ModelSettings(*architecture, path, not only_decoder, not only_encoder)


def is_config_of(class_name: str, config: dict[str, Any]) -> bool:
    """EasyAnimate never reads `_class_name`, so its VAEs are known by their blocks."""
    if class_name == _OMNIGEN and "SpatialTemporalDownBlock3D" in str(config.get("down_block_types")):
        return True
    return config.get("_class_name") == class_name


def _switch(params: Section, key: str, default: bool = False) -> bool:
    value = params.get(key, default)
    if value not in (True, False, None):
        raise SurestepError(f"{params.name(key)} must be true or false, not {value!r}")
    return bool(value)


def _literal(params: Section, key: str) -> Any:
    """EasyAnimate writes lists as Python tuples within a string."""
    value = params.get(key)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(value) if isinstance(value, str) else value
    if value is not None and not isinstance(value, list | tuple):
        raise SurestepError(f"{params.name(key)} must be a list, not {value!r:.200}")
    return None if value is None else list(value)


def _given(params: Section, plain: tuple[str, ...], lists: tuple[str, ...]) -> dict[str, Any]:
    values = {key: params.get(key) for key in plain} | {key: _literal(params, key) for key in lists}
    return {key: value for key, value in values.items() if value is not None}


def _cogvideox(params: Section) -> Architecture:
    own = ("norm_eps", "temporal_compression_ratio", "use_quant_conv", "use_post_quant_conv")
    return "AutoencoderKLCogVideoX", _given(params, (*_SHARED, *own), _LISTS), {}


def _omnigen(params: Section) -> Architecture:
    """diffusers has one of its many forms. Weights of another would load, and compute something else."""
    switches = ("cache_mag_vae", "cache_compression_vae", "slice_compression_vae", "slice_mag_vae")
    # As in EasyAnimate, the first that is on decides how a clip is cut up.
    cutting = [key for key in switches if _switch(params, key)][:1]
    # No config.json may change these, since EasyAnimate's trainer reads none.
    form: dict[str, Any] = {key: key in cutting for key in switches}
    form |= {
        "mid_block_type": params.get("mid_block_type", "MidBlock3D"),
        "mid_block_use_attention": _switch(params, "mid_block_use_attention", default=True),
        "mid_block_attention_type": params.get("mid_block_attention_type", "3d"),
        "mid_block_num_attention_heads": params.get("mid_block_num_attention_heads", 1),
        "mini_batch_encoder": params.get("mini_batch_encoder", 9),
        "mini_batch_decoder": params.get("mini_batch_decoder", 3),
        "use_gc_blocks": _literal(params, "use_gc_blocks"),
    }
    params.allow("ch", "ch_mult", "num_attention_heads")
    architecture = _given(params, _SHARED, _LISTS) | {
        "spatial_group_norm": _switch(params, "spatial_group_norm")
    }
    if params.values.get("block_out_channels", ()) is None:
        width, multiples = params.get("ch", 128), _literal(params, "ch_mult") or [1, 2, 4, 4]
        for key, number in [("ch", width), *(("ch_mult", multiple) for multiple in multiples)]:
            check_number(params.name(key), number)
        architecture["block_out_channels"] = [width * multiple for multiple in multiples]
    if (
        architecture["spatial_group_norm"]
        and cutting in ([], ["cache_mag_vae"])
        and form["mid_block_type"] == "MidBlock3D"
        and not form["mid_block_use_attention"]
        and not any(form["use_gc_blocks"] or ())
    ):
        return "AutoencoderKLMagvit", architecture, {"latent_channels": 4}
    return _OMNIGEN, {"block_out_channels": [128, 256, 512, 512]} | architecture | form, {}


def _wan(params: Section) -> Architecture:
    plain = ("base_dim", "decoder_base_dim", "z_dim", "num_res_blocks", "is_residual", "patch_size")
    lists = ("dim_mult", "attn_scales", "temperal_downsample")
    return "AutoencoderKLWan", _given(params, (*plain, "in_channels", "out_channels"), lists), {}


_TARGETS: dict[str, Callable[[Section], Architecture]] = {
    f"{_MODELS}cogvideox_casual3dcnn.AutoencoderKLMagvit_CogVideoX": _cogvideox,
    f"{_MODELS}omnigen_casual3dcnn.AutoencoderKLMagvit_fromOmnigen": _omnigen,
    "diffusers.AutoencoderKLWan": _wan,
}
