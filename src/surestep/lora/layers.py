"""Find a pipeline's layers by diffusers' names for them, written with dots or with underscores."""

import re
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.utils.names import join_names

PEFT_PREFIX = "base_model.model."
# Kohya and LyCORIS write underscores for dots, behind one of these prefixes.
_FLAT = re.compile(r"(?:lora_(?:unet|transformer)|lycoris|lora_(te[123]?))_([^.]+)")
_ENCODERS = {"te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2", "te3": "text_encoder_3"}
# What diffusers' older layouts call a layer, and what the models do.
_OTHER_NAMES = {
    "to_q": ["q_proj"],
    "to_k": ["k_proj"],
    "to_v": ["v_proj"],
    "to_out": ["to_out.0", "out_proj"],
}
# The layers that `fuse_qkv_projections` makes, and those that it makes them of.
_FUSED = {"to_qkv": ["to_q", "to_k", "to_v"], "to_added_qkv": ["add_q_proj", "add_k_proj", "add_v_proj"]}


class Target(NamedTuple):
    """A layer of the pipeline, and which rows of the file's layer are its outputs."""

    # The part as the file calls it, and the name within it.
    prefix: str
    name: str
    layer: Any
    rows: Tensor


class Layers:
    def __init__(self, pipe: Any, transformer: str) -> None:
        self._parts = vars(pipe) | (
            {"transformer": vars(pipe)[transformer]} if transformer in vars(pipe) else {}
        )
        names = ("unet", "transformer", getattr(pipe, "unet_name", "unet"))
        self._denoiser = next((name for name in names if name in self._parts), "transformer")
        self._flat_names: dict[str, dict[str, str]] = {}

    def absent_part(self, path: str) -> str | None:
        """The part that `path` is for, if the pipeline was made without it."""
        prefix = self._split(path)[0]
        return prefix if self._parts.get(prefix, True) is None else None

    def find(self, path: str, rows: Tensor) -> list[Target]:
        prefix, name = self._split(path)
        if self._parts.get(prefix) is None:
            return []
        if _FLAT.fullmatch(path):
            name = self._with_dots(prefix, name)
        if found := self._layer(prefix, name):
            return [Target(prefix, *found, rows)]
        stem, _, last = name.rpartition(".")
        pieces = [self._layer(prefix, join_names(stem, end)) for end in _FUSED.get(last, ())]
        layers = [piece for piece in pieces if piece]
        sizes = [len(layer.weight) for _, layer in layers]
        if not layers or sum(sizes) != len(rows):
            return []
        return [
            Target(prefix, *each, own) for each, own in zip(layers, torch.split(rows, sizes), strict=True)
        ]

    def _split(self, path: str) -> tuple[str, str]:
        """With no part named, it is the denoiser."""
        if match := _FLAT.fullmatch(path):
            return _ENCODERS.get(match[1], self._denoiser), match[2]
        first, _, rest = path.partition(".")
        return (first, rest) if first in self._parts else (self._denoiser, path.removeprefix(PEFT_PREFIX))

    def _with_dots(self, prefix: str, flat: str) -> str:
        if prefix not in self._flat_names:
            names = (
                name.replace("_orig_mod.", "").removeprefix("text_model.")
                for name, _ in self._parts[prefix].named_modules()
            )
            self._flat_names[prefix] = {name.replace(".", "_"): name for name in names}
        return self._flat_names[prefix].get(flat.removeprefix("text_model_"), flat)

    def _layer(self, prefix: str, name: str) -> tuple[str, Any] | None:
        # transformers 5 has no `text_model` within most text encoders.
        stem, _, last = name.replace(".processor.", ".").removeprefix("text_model.").rpartition(".")
        for top, end in product(("", "text_model"), (last, *_OTHER_NAMES.get(last, ()))):
            try:
                layer = self._parts[prefix].get_submodule(found := join_names(top, stem, end))
            except AttributeError:
                continue
            while hasattr(layer, "base_layer"):
                layer = layer.base_layer
            if isinstance(getattr(layer, "weight", None), Tensor):
                return found, layer
        return None
