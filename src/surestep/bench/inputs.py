"""The arguments of one call of each architecture, in the dtypes that its pipeline gives them."""

from typing import Any

import torch
from torch import Tensor

from surestep.bench.models import default_dtype, noise


def inputs_for(
    architecture: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, dict[str, Any]]:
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
    if architecture == "wan-transformer":
        return sample, {
            "timestep": torch.tensor([500], device=device),
            "encoder_hidden_states": randn(1, 512, 4096),
        }
    if architecture == "flux-transformer":
        positions = torch.cartesian_prod(*map(torch.arange, (1, *shape[2:])))
        # The model multiplies time and guidance by 1000 in bf16, which is exact for these values.
        return sample.flatten(2).transpose(1, 2).contiguous(), {
            "timestep": torch.tensor([0.5], device=device, dtype=dtype),
            "guidance": torch.tensor([4.0], device=device),
            "encoder_hidden_states": randn(1, 512, 4096),
            "pooled_projections": randn(1, 768),
            "img_ids": positions.to(device, dtype),
            "txt_ids": torch.zeros(512, 3, device=device, dtype=dtype),
        }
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
