"""Which of a pipeline's layers each layer of a file is for.

diffusers' converters know every family's names, and how its fused layers are split. But most take only plain
LoRAs, and they drop what they have no place for. So they are given a stand-in for the file, whose values
number its rows. What comes back says where each row goes, for any kind of adapter, and which were dropped.
"""

from collections.abc import Iterator
from typing import Any

import diffusers
import torch
from torch import Tensor

from surestep.errors import SurestepError, one_line
from surestep.lora.entries import Entry
from surestep.lora.keys import UNKNOWN, keys_by_layer, unknown_key
from surestep.lora.layers import PEFT_PREFIX, Layers, Target
from surestep.utils.support import NEWEST_DIFFUSERS, has_diffusers

# Row r of entry e has the number (e + 1) * _STRIDE + r, which fp64 holds exactly.
_STRIDE = 2**24
# Converters also tell layouts apart by the names of the factors, which a LoKr or LoHa does not have.
_SPELLINGS = (("lora_A", "lora_B"), ("lora_down", "lora_up"))


def map_entries(
    pipe: Any, layers: Layers, entries: list[Entry], unet_config: Any, has_settings: bool
) -> list[list[Target]]:
    """Each entry's targets. It has none if diffusers drops it, or if the pipeline lacks its layer."""
    direct = [layers.find(entry.name, torch.arange(entry.rows)) if entry.rows else [] for entry in entries]
    unresolved = [
        entry
        for entry, targets in zip(entries, direct, strict=True)
        if not (targets or layers.absent_part(entry.name))
    ]
    # For a few families, diffusers takes such a file without its settings, at a scaling of 1.
    lacks_settings = not has_settings and any(entry.name.startswith(PEFT_PREFIX) for entry in entries)
    if not unresolved and not lacks_settings:
        return direct
    needs_spelling = any(entry.has_factors and "up" not in entry.keys for entry in entries)
    results, failure = [], None
    for spelling in _SPELLINGS[: 1 + needs_spelling]:
        try:
            results.append(list(_converted(pipe, entries, spelling, unet_config)))
        except Exception as error:  # Converters raise all sorts at a layout that they do not know.
            failure = error
    if lacks_settings and not any(_lacks_peft_prefix(result) for result in results):
        raise SurestepError(
            "its alpha is in PEFT's adapter_config.json; pass a local folder that contains that file."
            f"{upgrade_hint()}"
        ) from failure
    if failure and not results:
        if unknown := next((entry for entry in entries if UNKNOWN in entry.keys), None):
            raise unknown_key(unknown.name) from failure
        raise SurestepError(
            f"diffusers cannot convert its layout for a {type(pipe).__name__} ({one_line(failure)}). "
            f"It has layers such as {unresolved[0].name}: is it for another model?{upgrade_hint()}"
        ) from failure
    return max((_targets(layers, entries, result) for result in results), key=lambda it: sum(map(bool, it)))


def upgrade_hint() -> str:
    """To follow a full stop. Each release of diffusers brings more converters."""
    if has_diffusers(NEWEST_DIFFUSERS):
        return ""
    return f" diffusers {diffusers.__version__} knows fewer layouts than later releases, so try upgrading it."


def _lacks_peft_prefix(result: list[tuple[str, int, Tensor]]) -> bool:
    return bool(result) and not any(PEFT_PREFIX in path for path, _, _ in result)


def _targets(
    layers: Layers, entries: list[Entry], result: list[tuple[str, int, Tensor]]
) -> list[list[Target]]:
    targets: list[list[Target]] = [[] for _ in entries]
    for path, index, rows in result:
        if UNKNOWN in entries[index].keys:
            raise unknown_key(entries[index].name)
        if entries[index].rows:
            targets[index] += layers.find(path, rows)
    return targets


def _converted(
    pipe: Any, entries: list[Entry], spelling: tuple[str, str], unet_config: Any
) -> Iterator[tuple[str, int, Tensor]]:
    """diffusers' name of each layer, with the index of its entry and the rows that it takes of that."""
    marker_file: dict[str, Tensor] = {}
    for index, entry in enumerate(entries):
        numbers = (index + 1) * _STRIDE + torch.arange(entry.rows or 1, dtype=torch.float64)
        marker_file |= _markers(entry, numbers, spelling)
    result = pipe.lora_state_dict(
        marker_file, **({} if unet_config is None else {"unet_config": unet_config})
    )
    tensors = result[0] if isinstance(result, tuple) else result
    for path, keys in keys_by_layer(tensors).items():
        if "up" in keys and "down" in keys:
            numbers = (tensors[keys["up"]] @ tensors[keys["down"]]).flatten()
        elif roles := keys.keys() - {"alpha", "down"}:
            numbers = tensors[keys[min(roles)]].flatten()
        else:
            continue
        index = int(numbers[0]) // _STRIDE - 1
        rows = numbers - (index + 1) * _STRIDE
        is_known = 0 <= index < len(entries) and 0 <= rows.min() <= rows.max() < (entries[index].rows or 1)
        if not (is_known and rows.equal(rows.round())):
            raise ValueError(f"the converter changes the values of {path}, not just its name and rows")
        yield path, index, rows.long()


def _markers(entry: Entry, numbers: Tensor, spelling: tuple[str, str]) -> dict[str, Tensor]:
    """With a rank and an alpha of 2, since some converters cut a factor in half."""
    alpha = torch.tensor(2.0, dtype=torch.float64)
    if not entry.has_factors:
        values = {"alpha": alpha, "diff": numbers[:, None]}
        return {key: values.get(role, numbers).clone() for role, key in entry.keys.items()}
    if "up" in entry.keys:
        down, up, alpha_key = entry.keys["down"], entry.keys["up"], entry.keys.get("alpha")
    else:
        down, up = (f"{entry.name}.{factor}.weight" for factor in spelling)
        alpha_key = f"{entry.name}.alpha" if spelling == _SPELLINGS[1] else None
    factors = {down: numbers.new_full((2, 1), 0.5), up: numbers[:, None].repeat(1, 2)}
    return factors | ({alpha_key: alpha} if alpha_key else {})
