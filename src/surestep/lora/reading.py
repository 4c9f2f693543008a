"""From a LoRA file to a delta for each weight and bias. Nothing here alters the pipeline."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import nn

from surestep.errors import SurestepError, one_line
from surestep.lora.deltas import Delta, LowRank
from surestep.lora.entries import Entry, read_entries
from surestep.lora.fetching import fetch
from surestep.lora.layers import Layers, Target
from surestep.lora.mapping import map_entries, upgrade_hint
from surestep.lora.options import Options
from surestep.lora.scaling import require_mergeable_settings, scaling_of
from surestep.lora.state import Slot
from surestep.utils.names import join_names

_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NAMES_SHOWN = 5


def read_adapter(pipe: Any, source: Any, options: Options) -> dict[Slot, Delta]:
    if not hasattr(pipe, "lora_state_dict"):
        raise SurestepError(f"diffusers loads no LoRAs for a {type(pipe).__name__}")
    try:
        adapter, left_out = _read(pipe, source, options)
    except Exception as error:  # Parsers raise all sorts at a bad file.
        cause = error if isinstance(error, SurestepError) else one_line(error)
        what = "these tensors" if isinstance(source, Mapping) else source
        raise SurestepError(f"cannot load a LoRA from {what}: {cause}") from error
    for note in left_out:
        warnings.warn(f"surestep: the LoRA is merged only in part, since {note}", stacklevel=3)
    return adapter


def _read(pipe: Any, source: Any, options: Options) -> tuple[dict[Slot, Delta], list[str]]:
    tensors, settings = fetch(pipe, source, options)
    require_mergeable_settings(settings)
    entries, layers = read_entries(tensors), Layers(pipe, options.transformer)
    mapped = map_entries(pipe, layers, entries, options.unet_config, bool(settings))
    # diffusers does this for FLUX alone, whose Fill and Control models have more input channels.
    may_pad = hasattr(pipe, "_maybe_expand_lora_state_dict")
    adapter, unmapped = {}, []
    sources: dict[int, str] = {}
    for entry, targets in zip(entries, mapped, strict=True):
        if sum(len(target.rows) for target in targets) < (entry.rows or 1):
            unmapped.append(entry.name)
        for target in targets:
            for slot, delta in _deltas(entry, target, scaling_of(entry, target, settings), may_pad):
                if (first := sources.setdefault(id(getattr(*slot)), entry.name)) != entry.name:
                    raise SurestepError(f"{first} and {entry.name} are for the same weight; remove one")
                adapter[slot] = delta
    left_out = _explain(unmapped, layers)
    if not adapter:
        raise SurestepError("; ".join(["it has no factors for this pipeline", *left_out]))
    return adapter, left_out


def _deltas(entry: Entry, target: Target, scaling: float, may_pad: bool) -> Iterator[tuple[Slot, Delta]]:
    layer, where = target.layer, join_names(target.prefix, target.name)
    if entry.has_factors and not isinstance(layer, _MATMULS):
        raise SurestepError(f"{where} is a {type(layer).__name__}, not a linear or convolutional layer")
    deltas = {}
    if entry.weight:
        if entry.weight.has_input_magnitudes and len(target.rows) < entry.rows:
            raise SurestepError(
                f"{entry.name} has a DoRA magnitude for each input, and diffusers splits this layer into "
                "several, so it cannot be merged"
            )
        delta = replace(entry.weight.select(target.rows), scaling=scaling)
        deltas["weight"] = _padded(delta, layer, where) if may_pad else delta
    if entry.bias:
        # PEFT scales `lora_B.bias` with the factors. `diff_b` is the difference itself.
        delta = replace(entry.bias.select(target.rows), scaling=scaling if "bias" in entry.keys else 1.0)
        if getattr(layer, "bias", None) is not None:
            deltas["bias"] = delta
        elif delta.tensors[0].any():
            raise SurestepError(f"it adds a bias to {where}, which has none; use load_lora_weights for it")
    for attribute, delta in deltas.items():
        slot = Slot(layer, attribute)
        if not _fits(delta, tuple(slot.tensor.shape)):
            raise SurestepError(
                f"{entry.name} is for a {attribute} of {list(delta.shape)}, and {where} has one of "
                f"{list(slot.tensor.shape)}: is it for another model?"
            )
        if not delta.is_finite():
            raise SurestepError(f"{entry.name} contains NaN or infinity")
        yield slot, delta


def _padded(delta: Delta, layer: Any, where: str) -> Delta:
    """The inputs that the LoRA does not know get zeros."""
    if not (isinstance(delta, LowRank) and isinstance(layer, nn.Linear)):
        return delta
    up, down = delta.tensors
    if len(up) > layer.out_features or down.shape[1] > layer.in_features:
        raise SurestepError(
            f"it would enlarge {where} from {[layer.out_features, layer.in_features]} to "
            f"{list(delta.shape)}, which cannot be done in place. For a Control LoRA, use "
            "load_lora_weights; any other is for another model"
        )
    down = F.pad(down, (0, layer.in_features - down.shape[1]))
    return replace(delta, tensors=(up, down), shape=(len(up), layer.in_features))


def _fits(delta: Delta, shape: tuple[int, ...]) -> bool:
    if delta.magnitude is not None and delta.magnitude.shape[1] not in (1, *shape[1:2]):
        return False
    if len(delta.shape) == len(shape):
        return delta.shape == shape
    return (delta.shape[0], math.prod(delta.shape)) == (shape[0], math.prod(shape))


def _explain(unmapped: list[str], layers: Layers) -> list[str]:
    notes = []
    if absent := sorted({part for name in unmapped if (part := layers.absent_part(name))}):
        notes.append(f"it is also for {', '.join(absent)}, which is None")
    if names := [name for name in unmapped if not layers.absent_part(name)]:
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        note = f"diffusers finds no layer in this pipeline for {', '.join(names[:_NAMES_SHOWN])}{rest}"
        notes.append(f"{note}.{hint}" if (hint := upgrade_hint()) else note)
    return notes
