"""Turn the arguments of ComfyUI's UNet into those of diffusers', or say why they have no such form."""

from typing import Any

import torch
from torch import Tensor

from ..families.base import UnsupportedError

# Notes for other nodes, which the UNet itself does not act on.
_INERT_OPTIONS = {
    *("cond_or_uncond", "uuids", "sigmas", "sample_sigmas", "wrappers", "callbacks"),
    *("easycache", "context_window", "original_shape", "activations_shape"),
    *("transformer_index", "block", "block_index"),
}
_INERT_ARGUMENTS = {"crossattn_controlnet"}


def translate(
    is_video: bool,
    x: Tensor,
    timesteps: Tensor,
    context: Tensor,
    y: Tensor | None = None,
    control: Any = None,
    transformer_options: dict[str, Any] | None = None,
    **others: Any,
) -> dict[str, Any]:
    for name, value in (transformer_options or {}).items():
        if name not in _INERT_OPTIONS and _is_set(value):
            within = f" ({', '.join(map(str, value))})" if isinstance(value, dict) else ""
            raise UnsupportedError(f"another node has set {name}{within}")
    frames = others.pop("num_video_frames", None) if is_video else None
    if unknown := [name for name, value in others.items() if name not in _INERT_ARGUMENTS and _is_set(value)]:
        raise UnsupportedError(f"the call has arguments that surestep does not know: {', '.join(unknown)}")
    if not is_video:
        named = {"sample": x, "timestep": timesteps, "encoder_hidden_states": context, "class_labels": y}
        return named | _residuals(control, x.dtype)
    if _is_set(control):
        raise UnsupportedError("the UNet of a video has a ControlNet")
    if frames is None or y is None or len(x) % frames:
        raise UnsupportedError("the call is not for whole clips")
    return {
        "sample": x.unflatten(0, (-1, frames)),
        "timestep": _by_clip(timesteps, frames),
        "encoder_hidden_states": _by_clip(context, frames),
        "added_time_ids": _by_clip(y, frames),
    }


def _is_set(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_set, value.values() if isinstance(value, dict) else value))
    return value is not None


def _residuals(control: Any, dtype: torch.dtype) -> dict[str, Any]:
    """A ControlNet's lists have diffusers' order."""
    if not _is_set(control):
        return {}
    skips, middle = control.get("output") or [None], control.get("middle") or [None]
    if _is_set(control.get("input")) or len(middle) != 1 or any(each is None for each in (*skips, *middle)):
        raise UnsupportedError("its control is not that of a usual ControlNet, but perhaps a T2I adapter's")
    return {
        "down_block_additional_residuals": [each.to(dtype) for each in skips],
        "mid_block_additional_residual": middle[0].to(dtype),
    }


def _by_clip(tensor: Tensor, frames: int) -> Tensor:
    """ComfyUI has a row for each frame, where diffusers has one for each clip."""
    clips = tensor.unflatten(0, (-1, frames))
    if not torch.equal(clips, clips[:, :1].expand_as(clips)):
        raise UnsupportedError("the frames of a clip differ in their conditioning")
    return clips[:, 0].contiguous()
