"""The classes of VAE that can be sliced, each checked once against the diffusers that is installed."""

from functools import cache
from typing import Any

import diffusers
import torch

from surestep.errors import SurestepError, one_line
from surestep.recompute import autoencoder_kl, cogvideox, magvit, omnigen, wan
from surestep.recompute.family import Family
from surestep.recompute.omnigen_model import AutoencoderKLOmnigen
from surestep.utils.arguments import tensors_in
from surestep.utils.metrics import distance
from surestep.utils.tolerances import tolerance

FAMILIES: dict[Any, Family] = {
    diffusers.AutoencoderKL: autoencoder_kl.FAMILY,
    diffusers.AutoencoderKLCogVideoX: cogvideox.FAMILY,
    diffusers.AutoencoderKLFlux2: autoencoder_kl.FAMILY,
    diffusers.AutoencoderKLMagvit: magvit.FAMILY,
    diffusers.AutoencoderKLQwenImage: wan.QWEN_IMAGE,
    diffusers.AutoencoderKLWan: wan.FAMILY,
    AutoencoderKLOmnigen: omnigen.FAMILY,
}


def family_of(cls: type) -> Family:
    if cls not in FAMILIES:
        names = ", ".join(known.__name__ for known, family in FAMILIES.items() if family.methods)
        raise SurestepError(f"low-memory training supports {names}, not {cls.__name__}")
    if reason := _why_changed(cls):
        raise SurestepError(
            f"{cls.__name__} in diffusers {diffusers.__version__} {reason}; "
            "upgrade surestep, or install an earlier diffusers"
        )
    return FAMILIES[cls]


@cache
def _why_changed(cls: Any) -> str | None:
    family = FAMILIES[cls]
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            differences = [_compare(cls(**settings).double(), family) for settings in family.examples]
        except Exception as error:
            return f"failed its probe with {one_line(error)}"
    allowed = tolerance("block", torch.float64)
    wrong = [difference for difference in differences if not difference < allowed]
    return f"differs from surestep's implementation by {wrong[0]:.1e}" if wrong else None


def _compare(vae: Any, family: Family) -> float:
    for weight in vae.parameters():
        if weight.squeeze().dim() == 1:  # At its initial value, leaving it out would not show.
            weight += 0.2 * torch.randn_like(weight)
    side = 2 * family.size_step(vae)
    frames = [] if isinstance(vae.encoder.conv_in, torch.nn.Conv2d) else [9]
    x = torch.randn(1, 3, *frames, side, side, dtype=torch.float64)
    total = 0.0
    for path, method in family.methods.items():  # The encoder's, then the decoder's.
        owner, _, name = path.rpartition(".")
        module = vae.get_submodule(owner)
        # Ours first: diffusers' may leave frames behind in the model.
        ours, expected = (tensors_in(out)[0] for out in (method(module, x), getattr(module, name)(x)))
        total += distance(ours, expected)
        x = expected[:, : expected.shape[1] // 2]
    return total
