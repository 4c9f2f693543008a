"""A key in a LoRA file names a layer, and then says what the tensor is to that layer: its role."""

import re
from collections.abc import Mapping

from torch import Tensor

from surestep.errors import SurestepError

UNKNOWN = "unknown"

# PEFT leaves the adapter's name in some keys.
_NAME = r"(?:\.\w+)??"
_LORA = r"[._]lora(?:_linear_layer)?[._]"
_LYCORIS = [
    *(f"lokr_w{side}{factor}" for side in "12" for factor in ("", "_a", "_b")),
    *(f"hada_w{side}_{factor}" for side in "12" for factor in "ab"),
    *("lokr_t2", "hada_t1", "hada_t2"),
]
_ENDINGS = {
    "down": rf"{_LORA}(?:A|down){_NAME}\.weight|\.down\.weight",
    "up": rf"{_LORA}(?:B|up){_NAME}\.weight|\.up\.weight",
    "mid": r"\.lora_mid\.weight",
    "bias": rf"{_LORA}(?:B|up){_NAME}\.bias",
    # diffusers names some alphas after the first factor.
    "alpha": rf"(?:{_LORA}(?:A|down)\.weight)?\.alpha",
    "magnitude": rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?",
    "dora_scale": r"\.dora_scale",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    "norm": r"(?:(?<=\.norm_[qk])|(?<=\.norm_added_[qk]))\.weight|(?<=_norm)\.scale",
} | {role: rf"\.{role}{_NAME}" for role in _LYCORIS}
_KEY = re.compile("(.+?)(?:" + "|".join(f"(?P<{role}>{end})" for role, end in _ENDINGS.items()) + ")")


def split_key(key: str) -> tuple[str, str]:
    """The layer's name and the role. A key of an unknown kind counts as a layer of its own."""
    match = _KEY.fullmatch(key)
    return (match[1], str(match.lastgroup)) if match else (key, UNKNOWN)


def keys_by_layer(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """For each layer's name, the key of each role."""
    layers: dict[str, dict[str, str]] = {}
    for key in tensors:
        name, role = split_key(key)
        if (first := layers.setdefault(name, {}).setdefault(role, key)) != key:
            raise SurestepError(
                f"{first} and {key} are the same tensor of two adapters; save each on its own"
            )
    return layers


def unknown_key(key: str) -> SurestepError:
    return SurestepError(
        f"{key} is no LoRA factor, and cannot be merged; surestep merges LoRA, DoRA, LoKr and LoHa"
    )
