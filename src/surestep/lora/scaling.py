"""An adapter's scaling (alpha / rank), from its alphas or from the settings that PEFT saved with it."""

import math
import re
from typing import Any

from surestep.errors import SurestepError
from surestep.lora.deltas import LowRank
from surestep.lora.entries import Entry
from surestep.lora.layers import Target

_PEFT_DEFAULT_ALPHA = 8
# With these, PEFT's layer computes something other than the weight plus the factors' product.
_VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "use_bdlora", "use_qalora")
# These rewrite the base weights, and the factors were trained on top of the result.
_REWRITING = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def require_mergeable_settings(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        if name in _VARIANTS and value:
            raise SurestepError(f"it was trained with {name}={value!r}; use load_lora_weights for it")
        if name == "init_lora_weights" and str(value).lower().startswith(_REWRITING):
            raise SurestepError(
                f"it was trained with {name}={value!r}, which changes the base weights; "
                "have PEFT convert it to a plain LoRA, or use load_lora_weights"
            )


def scaling_of(entry: Entry, target: Target, settings: dict[str, Any]) -> float:
    if not entry.has_factors:
        return 1.0
    if entry.alpha is not None:
        return entry.alpha / entry.rank if entry.rank else 1.0
    own = {key.removeprefix(f"{target.prefix}."): value for key, value in settings.items()}
    is_lora = isinstance(entry.weight, LowRank)
    default = own.get("lora_alpha" if is_lora else "alpha", _PEFT_DEFAULT_ALPHA if "r" in own else None)
    alpha = _for_layer(own.get("alpha_pattern"), target.name, default)
    rank = entry.rank or _for_layer(own.get("rank_pattern"), target.name, own.get("r"))
    if alpha is None or rank is None:
        return 1.0
    return alpha / (math.sqrt(rank) if own.get("use_rslora") else rank)


def _for_layer(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    bare = name.removeprefix("text_model.")
    for pattern, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", each) for each in (bare, f"text_model.{bare}")):
            return value
    return default
