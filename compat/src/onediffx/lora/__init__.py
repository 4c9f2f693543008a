"""`onediffx.lora`, on `surestep.lora`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from surestep import SurestepError, lora


class _BadLoraError(SurestepError, ValueError):
    """Scripts catch OneDiff's `ValueError`."""


def load_and_fuse_lora(
    pipeline: Any,
    pretrained_model_name_or_path_or_dict: Any,
    adapter_name: str | None = None,
    *,
    lora_scale: float = 1.0,
    **kwargs: Any,
) -> None:
    source = pretrained_model_name_or_path_or_dict
    load_lora_and_optionally_fuse(pipeline, source, adapter_name, fuse=True, lora_scale=lora_scale, **kwargs)


def load_lora_and_optionally_fuse(
    pipeline: Any,
    pretrained_model_name_or_path_or_dict: Any,
    adapter_name: str | None = None,
    *,
    fuse: bool,
    lora_scale: float | None = None,
    offload_device: str | torch.device = "cuda",
    use_cache: bool = False,
    **kwargs: Any,
) -> None:
    if adapter_name in lora.loaded(pipeline):
        warnings.warn(f"the adapter {adapter_name} is loaded already, and stays as it is", stacklevel=2)
        return
    if fuse and (others := lora.active(pipeline)):
        warnings.warn(f"this LoRA is fused on top of {', '.join(others)}", stacklevel=2)
    try:
        lora.load(
            pipeline,
            pretrained_model_name_or_path_or_dict,
            adapter_name,
            scale=_scale(lora_scale) if fuse else None,
            keep_on="cpu" if str(offload_device) == "cpu" else "device",
            **kwargs,
        )
    except SurestepError as error:
        raise _BadLoraError(str(error)) from error


def unfuse_lora(pipeline: Any) -> None:
    lora.activate(pipeline, [])


def set_and_fuse_adapters(
    pipeline: Any,
    adapter_names: str | Sequence[str] | None = None,
    adapter_weights: float | Sequence[float | None] | None = None,
) -> None:
    if not (loaded := lora.loaded(pipeline)):
        raise RuntimeError("no LoRA is loaded")
    names = loaded if adapter_names is None else _listed(adapter_names)
    weights = adapter_weights if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
    if len(weights) != len(names):
        raise ValueError(f"there are {len(names)} adapters and {len(weights)} weights")
    if unknown := [name for name in names if name not in loaded]:
        warnings.warn(f"no adapter named {', '.join(unknown)} is loaded", stacklevel=2)
    pairs = zip(names, weights, strict=True)
    lora.activate(pipeline, {name: _scale(weight) for name, weight in pairs if name in loaded})


def delete_adapters(
    self: Any, adapter_names: str | Sequence[str] | None = None, safe_delete: bool = True
) -> None:
    """`self` is the pipeline, under OneDiff's name for it."""
    if unknown := set(_listed(adapter_names or ())).difference(lora.loaded(self)):
        raise KeyError(min(unknown))
    lora.delete(self, adapter_names)


def get_active_adapters(self: Any) -> list[str]:
    return list(lora.active(self))


def update_graph_with_constant_folding_info(module: Any, info: Any = None) -> None:
    """Has no effect: surestep reads the live weights."""


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _scale(weight: float | None) -> float:
    return 1.0 if weight is None else float(weight)
