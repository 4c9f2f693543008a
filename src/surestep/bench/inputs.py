"""The arguments of one call of each architecture, in the dtypes that its pipeline gives them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.bench.models import default_dtype, noise

_Inputs = tuple[Any, dict[str, Any]]
_Noise = Callable[..., Tensor]
_PROMPT_TOKENS = 128


def inputs_for(
    architecture: str, model: Any, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> _Inputs:
    """The sample, and the other arguments by name."""
    rounded_to = default_dtype(device, architecture)

    def randn(*sizes: int) -> Tensor:
        return noise(sizes, device, dtype, rounded_to)

    def cfg_pair(*values: float) -> Tensor:
        return torch.tensor([values] * 2).half().to(device, dtype)

    sample = randn(*shape)
    if architecture.endswith("vae"):
        return sample, {"num_frames": len(sample)} if architecture == "svd-vae" else {}
    if architecture == "svd-unet":
        return sample, {
            "timestep": torch.tensor(0.5, device=device),
            "encoder_hidden_states": randn(2, 1, 1024),
            "added_time_ids": cfg_pair(6, 127, 0.02),
        }
    if architecture in _TRANSFORMERS:
        return _TRANSFORMERS[architecture](model, sample, randn)
    conditions: dict[str, Any] = {
        "timestep": torch.tensor(500.0, device=device),
        "encoder_hidden_states": randn(2, 77, 768 if architecture == "sd15-unet" else 2048),
    }
    if architecture == "sdxl-unet":
        conditions["added_cond_kwargs"] = {
            "text_embeds": randn(2, 1280),
            "time_ids": cfg_pair(1024, 1024, 0, 0, 1024, 1024),
        }
    return sample, conditions


def _tokens(sample: Tensor) -> Tensor:
    return sample.flatten(2).transpose(1, 2).contiguous()


def _positions(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes))


def _flux(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    # The model multiplies time and guidance by 1000 in bf16, which is exact for these values.
    return _tokens(sample), {
        "timestep": sample.new_tensor([0.5]),
        "guidance": torch.tensor([4.0], device=sample.device),
        "encoder_hidden_states": randn(1, 512, 4096),
        "pooled_projections": randn(1, 768),
        "img_ids": _positions(1, *sample.shape[2:]).to(sample),
        "txt_ids": sample.new_zeros(512, 3),
    }


def _flux2_klein(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    """Its pipeline pads every prompt to 512 tokens, and sends no mask."""
    return _tokens(sample), {
        "timestep": sample.new_tensor([0.5]),
        "encoder_hidden_states": randn(1, 512, 7680),
        "img_ids": _positions(1, *sample.shape[2:], 1)[None].to(sample.device),
        "txt_ids": _positions(1, 1, 1, 512)[None].to(sample.device),
    }


def _qwen_image(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    """Its pipeline drops the mask of a prompt that has no padding."""
    return _tokens(sample), {
        "timestep": sample.new_tensor([0.5]),
        "encoder_hidden_states": randn(1, _PROMPT_TOKENS, 3584),
        "img_shapes": [[(1, *sample.shape[2:])]],
        "attention_kwargs": {},
    }


def _z_image(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    """Turbo, which needs no CFG."""
    return list(sample), {
        "t": torch.tensor([0.5], device=sample.device),
        "cap_feats": [randn(_PROMPT_TOKENS, 2560)],
    }


def _wan(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    return sample, {
        "timestep": torch.tensor([500], device=sample.device),
        "encoder_hidden_states": randn(1, 512, 4096),
    }


def _wan_vace(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    return sample, _wan(model, sample, randn)[1] | {
        "control_hidden_states": randn(1, 96, *sample.shape[2:]),
        "control_hidden_states_scale": sample.new_ones(len(model.config.vace_layers)),
    }


def _ltx2(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    """Both halves of CFG, at 24 fps. The connectors fill the prompt's padding, so its mask is all ones."""
    (batch, _, frames, height, width), device = sample.shape, sample.device
    audio_frames = round((8 * frames - 7) / 24 * 25)
    timestep = torch.full((batch,), 500.0, device=device)
    mask = torch.ones(batch, 1024, dtype=torch.int64, device=device)
    video_prompt, audio_prompt = randn(2, batch, 1024, 3840)
    return _tokens(sample), {
        "audio_hidden_states": randn(batch, audio_frames, 128),
        "encoder_hidden_states": video_prompt,
        "audio_encoder_hidden_states": audio_prompt,
        "timestep": timestep,
        "sigma": timestep,
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "num_frames": frames,
        "height": height,
        "width": width,
        "audio_num_frames": audio_frames,
        "video_coords": model.rope.prepare_video_coords(batch, frames, height, width, device),
        "audio_coords": model.audio_rope.prepare_audio_coords(batch, audio_frames, device),
    }


def _hunyuan_video15(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    """Text to video from a prompt that quotes nothing, so the image's and the glyphs' inputs are zeros."""
    return torch.cat([sample, sample.new_zeros(1, 33, *sample.shape[2:])], 1), {
        "timestep": sample.new_tensor([500]),
        "encoder_hidden_states": randn(1, 1000, 3584),
        "encoder_attention_mask": (torch.arange(1000) < _PROMPT_TOKENS)[None].to(sample),
        "encoder_hidden_states_2": sample.new_zeros(1, 256, 1472),
        "encoder_attention_mask_2": sample.new_zeros(1, 256),
        "image_embeds": sample.new_zeros(1, 729, 1152),
    }


def _sana_or_pixart(model: Any, sample: Tensor, randn: _Noise) -> _Inputs:
    """Both halves of CFG, with prompts that are padded to 300 tokens."""
    words = torch.tensor([[1], [_PROMPT_TOKENS]])
    return sample, {
        "timestep": torch.full((2,), 500.0, device=sample.device),
        "encoder_hidden_states": randn(2, 300, model.config.caption_channels),
        "encoder_attention_mask": (torch.arange(300) < words).to(sample.device, torch.int64),
    }


_TRANSFORMERS = {
    "flux-transformer": _flux,
    "flux2-klein-transformer": _flux2_klein,
    "qwen-image-transformer": _qwen_image,
    "z-image-transformer": _z_image,
    "wan-transformer": _wan,
    "wan-14b-transformer": _wan,
    "wan-vace-transformer": _wan_vace,
    "ltx2-transformer": _ltx2,
    "hunyuan-video15-transformer": _hunyuan_video15,
    "sana-transformer": _sana_or_pixart,
    "pixart-transformer": _sana_or_pixart,
}
