"""Real architectures with seeded random weights."""

import json
from importlib import resources
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLCogVideoX,
    AutoencoderKLTemporalDecoder,
    UNet2DConditionModel,
    UNetSpatioTemporalConditionModel,
)

_CLASSES = (
    AutoencoderKL,
    AutoencoderKLCogVideoX,
    AutoencoderKLTemporalDecoder,
    UNet2DConditionModel,
    UNetSpatioTemporalConditionModel,
)

# The same blocks but narrower, for a CPU.
_SMALL: dict[str, dict[str, Any]] = {
    "sd15-unet": {"block_out_channels": [64, 128, 256, 256], "attention_head_dim": 2},
    "svd-unet": {"block_out_channels": [64, 128, 256, 256], "num_attention_heads": [1, 2, 4, 4]},
    "sdxl-vae": {"block_out_channels": [32, 64, 128, 128]},
    "cogvideox-vae": {"block_out_channels": [32, 64, 64, 128], "layers_per_block": 1},
    "svd-vae": {"block_out_channels": [32, 64, 128, 128]},
}


def build_model(name: str, device: torch.device, dtype: torch.dtype, small: bool = False) -> Any:
    """On a card the weights are fp16 numbers whatever `dtype` is, so that a reference has the same ones."""
    architecture = json.loads(resources.files(__package__).joinpath("architectures.json").read_text())[name]
    config = architecture["config"] | (_SMALL[name] if small else {})
    default_dtype = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(usual_dtype(device))
    try:
        with device:
            model = next(kind for kind in _CLASSES if kind.__name__ == architecture["class"])(**config)
    finally:
        torch.set_default_dtype(default_dtype)
    # Not diffusers' own `to`, which warns at every cast.
    return torch.nn.Module.to(model, device, dtype).eval().requires_grad_(False)


def usual_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def noise(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return drawn.to(usual_dtype(device)).to(device, dtype)
