"""The first-use check: a small input through ComfyUI's model and through ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from surestep.utils.metrics import distance
from surestep.utils.tolerances import tolerance

from .families import UnsupportedError

# A causal VAE treats the first and the second unlike the rest.
_LATENT_FRAMES = 3


def require_close(apart: float, dtype: torch.dtype) -> float:
    if not apart <= (allowed := tolerance("block", dtype)):
        raise UnsupportedError(
            f"on a small input surestep differed from it by {apart:.2g}, and {allowed:g} is allowed"
        )
    return apart


def distance_from_core(vae: Any, half: str, ours: Callable[[Tensor], Tensor]) -> float:
    """That of the closest sample. A wrong model spoils all of them, and rounding in bf16 can spoil some."""
    sample = _latents(vae) if half == "decode" else _images(vae)
    results = []
    for run in (partial(getattr(comfy.sd.VAE, half), vae), ours):
        # Both draw the same noise, and the workflow's own is not moved on.
        with torch.random.fork_rng([vae.device] * (vae.device.type != "cpu"), device_type=vae.device.type):
            results.append(run(sample).float() - (0.5 if half == "decode" else 0))
    reference, result = results
    if not reference.isfinite().all():
        raise UnsupportedError(
            f"its result in {vae.vae_dtype} holds NaN, so surestep cannot be compared with it"
        )
    return min(map(distance, result, reference)) if result.shape == reference.shape else float("inf")


def _latents(vae: Any) -> Tensor:
    """For an image VAE, a batch: SVD's decoder takes that for frames."""
    scale = vae.spacial_compression_decode()
    size = vae.latent_channels, *(side // scale for side in _size(vae))
    latents = torch.randn((_LATENT_FRAMES, *size), generator=torch.Generator().manual_seed(0))
    return latents.transpose(0, 1)[None] if vae.latent_dim == 3 else latents


def _images(vae: Any) -> Tensor:
    """Noise, since SDXL's encoder magnifies rounding errors far more on smooth images."""
    frames = 1 + (_LATENT_FRAMES - 1) * (vae.temporal_compression_decode() or 1)
    return torch.rand((frames, *_size(vae), 3), generator=torch.Generator().manual_seed(0))


def _size(vae: Any) -> tuple[int, int]:
    """In pixels. Reflected padding needs two latents."""
    unit = max(16, vae.spacial_compression_decode())
    return 2 * unit, 3 * unit
