"""The options of `load_lora_weights`, sorted by what they mean here."""

from dataclasses import dataclass
from typing import Any

from surestep.errors import SurestepError

FETCHING = (
    "weight_name",
    "subfolder",
    "revision",
    "token",
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "use_safetensors",
)
_ROUTES = {"load_into_transformer_2": "transformer_2", "load_into_transformer_ref": "transformer_ref"}
_CURRENT = (*FETCHING, *_ROUTES, "adapter_name", "hotswap", "low_cpu_mem_usage", "unet_config")
# Of earlier releases of diffusers, and of OneDiff. None of them bears on the weights.
_FORMER = ("use_auth_token", "resume_download", "use_cache", "offload_device", "offload_weight")


@dataclass(frozen=True)
class Options:
    fetching: dict[str, Any]
    # The part that gets what the file has for `transformer`.
    transformer: str
    unet_config: Any
    adapter_name: str | None
    hotswap: bool


def read_options(pipe: Any, options: dict[str, Any]) -> Options:
    if unknown := [name for name in options if name not in _CURRENT + _FORMER]:
        raise SurestepError(
            f"lora.load has no option {', '.join(unknown)}; "
            f"it takes name, scale, keep_on, {', '.join(_CURRENT)}"
        )
    fetching = {name: options[name] for name in FETCHING if name in options}
    if "use_auth_token" in options:
        fetching.setdefault("token", options["use_auth_token"])
    unet_config = options.get("unet_config") or getattr(vars(pipe).get("unet"), "config", None)
    hotswap = bool(options.get("hotswap"))
    return Options(fetching, _transformer(pipe, options), unet_config, options.get("adapter_name"), hotswap)


def _transformer(pipe: Any, options: dict[str, Any]) -> str:
    parts = vars(pipe)
    for option, part in _ROUTES.items():
        if options.get(option):
            if parts.get(part) is None:
                raise SurestepError(
                    f"{option}={options[option]!r} needs a {part}, and this {type(pipe).__name__} has none; "
                    "leave the option out"
                )
            return part
    # MiniMax-H3 may be loaded with its second transformer alone, which then takes any LoRA.
    if parts.get("transformer") is None and parts.get("transformer_ref") is not None:
        return "transformer_ref"
    return "transformer"
