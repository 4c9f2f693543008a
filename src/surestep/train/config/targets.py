"""The models that a YAML may name, and what their `params` mean to diffusers."""

import ast
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surestep.errors import SurestepError
from surestep.train.config.sections import Section
from surestep.train.config.settings import ModelSettings

_MODELS = "easyanimate.vae.ldm.models."
_SHARED = ("in_channels", "out_channels", "act_fn", "norm_num_groups", "latent_channels", "layers_per_block")
_LISTS = ("down_block_types", "up_block_types", "block_out_channels")
Architecture = tuple[str, dict[str, Any], dict[str, Any]]


def read_model(model: Section, params: Section, folder: str | None) -> ModelSettings:
    """`folder` is `--model`. It takes the place of the YAML's model and weights."""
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
        # People point at the pipeline as often as at its VAE.
        weights = Path(folder, "vae") if Path(folder, "model_index.json").is_file() else Path(folder)
        architecture = str(read_config(weights / "config.json").get("_class_name")), {}, {}
    return ModelSettings(*architecture, str(weights) if weights else None, not only_decoder, not only_encoder)


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise SurestepError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise SurestepError(f"{path} is not a valid model config: {error}") from error


def _switch(params: Section, key: str, default: bool = False) -> bool:
    value = params.get(key, default)
    if value not in (True, False, None):
        raise SurestepError(f"{params.name(key)} must be true or false, not {value!r}")
    return bool(value)


def _literal(params: Section, key: str) -> Any:
    """EasyAnimate writes lists as Python tuples within a string."""
    value = params.get(key)
    try:
        return list(ast.literal_eval(value)) if isinstance(value, str) else value
    except (ValueError, SyntaxError, TypeError) as error:
        raise SurestepError(f"{params.name(key)} must be a list, not {value!r}") from error


def _given(params: Section, plain: tuple[str, ...], lists: tuple[str, ...]) -> dict[str, Any]:
    values = {key: params.get(key) for key in plain} | {key: _literal(params, key) for key in lists}
    return {key: value for key, value in values.items() if value is not None}


def _cogvideox(params: Section) -> Architecture:
    own = ("norm_eps", "temporal_compression_ratio", "use_quant_conv", "use_post_quant_conv")
    return "AutoencoderKLCogVideoX", _given(params, (*_SHARED, *own), _LISTS), {}


def _omnigen(params: Section) -> Architecture:
    """diffusers has one of its many forms. Weights of another would load, and compute something else."""
    unsupported = {
        "mid_block_use_attention: false": _switch(params, "mid_block_use_attention", default=True),
        "spatial_group_norm: true": not _switch(params, "spatial_group_norm"),
        "cache_mag_vae: true": not _switch(params, "cache_mag_vae"),
        "no use_gc_blocks": any(_literal(params, "use_gc_blocks") or ()),
        "mid_block_type: MidBlock3D": params.get("mid_block_type", "MidBlock3D") != "MidBlock3D",
    }
    if needed := [setting for setting, is_unsupported in unsupported.items() if is_unsupported]:
        raise SurestepError(
            "surestep trains AutoencoderKLMagvit_fromOmnigen only as mag_v2 without attention, "
            f"which needs {', '.join(needed)}"
        )
    params.allow("cache_compression_vae", "slice_compression_vae", "slice_mag_vae", "ch", "ch_mult")
    params.allow("num_attention_heads", "mid_block_attention_type", "mid_block_num_attention_heads")
    architecture = _given(params, _SHARED, _LISTS) | {"spatial_group_norm": True}
    if params.values.get("block_out_channels", ()) is None:
        multiples = _literal(params, "ch_mult") or (1, 2, 4, 4)
        architecture["block_out_channels"] = [params.get("ch", 128) * multiple for multiple in multiples]
    return "AutoencoderKLMagvit", architecture, {"latent_channels": 4}


def _wan(params: Section) -> Architecture:
    plain = ("base_dim", "decoder_base_dim", "z_dim", "num_res_blocks", "is_residual", "patch_size")
    lists = ("dim_mult", "attn_scales", "temperal_downsample")
    return "AutoencoderKLWan", _given(params, (*plain, "in_channels", "out_channels"), lists), {}


_TARGETS: dict[str, Callable[[Section], Architecture]] = {
    f"{_MODELS}cogvideox_casual3dcnn.AutoencoderKLMagvit_CogVideoX": _cogvideox,
    f"{_MODELS}omnigen_casual3dcnn.AutoencoderKLMagvit_fromOmnigen": _omnigen,
    "diffusers.AutoencoderKLWan": _wan,
}
