"""The cheap work in front of a convolution. It is done again in the backward pass, so none of it is kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from surestep import ops

Tensors = Mapping[str, Tensor]


def upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Prologue:
    """Passes frames through. `first` is the number, within the clip, of the first one of them."""

    # How many times the input's size the result is.
    growth = 1
    # The most temporaries of a slice's size that its layer has, forwards or backwards.
    temporaries = 4

    def measure(self, x: Tensor) -> dict[str, Tensor]:
        """What it must be given to know of the whole clip."""
        return {}

    def prepare(self, tensors: Tensors) -> Tensors:
        """Add what serves every slice."""
        return tensors

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        return x


class Upsample(Prologue):
    """To twice the height and width, by repeating."""

    growth = 4

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        samples, frames, height, width, channels = x.shape
        repeated = x[:, :, :, None, :, None].expand(samples, frames, height, 2, width, 2, channels)
        return repeated.reshape(samples, frames, 2 * height, 2 * width, channels)


class PadEnds(Prologue):
    """One row and one column of zeros, as downsamplers want."""

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        return F.pad(x, (0, 0, 0, 1, 0, 1))


class PixelNorm(Prologue):
    """Each position to a root mean square of one, times `gamma`, then SiLU."""

    temporaries = 14

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        return _NormedByPixel.apply(x.contiguous(), tensors["gamma"])


class _NormedByPixel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor) -> Tensor:
        ctx.save_for_backward(x, gamma)
        ops.pixel_norm(x, None, gamma, x.shape[-1] ** 0.5, True, out := x.new_empty(x.shape))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, gamma = ctx.saved_tensors
        return ops.pixel_norm_gradients(x, gamma, x.shape[-1] ** 0.5, gradient.contiguous())


@dataclass(frozen=True)
class FrameNorm(Prologue):
    """GroupNorm within each frame, with `gamma` and `beta`, then SiLU."""

    temporaries = 14
    groups: int
    eps: float

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        grouped = upcast(x).unflatten(-1, (self.groups, -1))
        variance, mean = torch.var_mean(grouped, (2, 3, 5), correction=0, keepdim=True)
        gamma, beta = (tensors[name].view(self.groups, -1) for name in ("gamma", "beta"))
        return F.silu(torch.addcmul(beta, grouped - mean, gamma * (variance + self.eps).rsqrt()).flatten(-2))


@dataclass(frozen=True)
class ClipNorm(Prologue):
    """GroupNorm by the whole clip's `mean` and `variance`, with `gamma` and `beta`, then SiLU.

    Given a `latent`, which has the clip's frames, two projections of it scale and shift the norm's result.
    """

    groups: int
    eps: float

    def measure(self, x: Tensor) -> dict[str, Tensor]:
        mean, variance = ops.group_statistics(ops.take_moments(x.flatten(1, 2)), x.shape[4], self.groups)
        return {"mean": mean, "variance": variance}

    def prepare(self, tensors: Tensors) -> Tensors:
        """All but SiLU is one `gain` and one `shift`."""
        gamma, beta = (tensors[name].view(self.groups, -1) for name in ("gamma", "beta"))
        gain = gamma * (tensors["variance"] + self.eps).rsqrt()[:, :, None]
        shift = beta - tensors["mean"][:, :, None] * gain
        gain, shift = (term.view(len(term), 1, 1, 1, -1) for term in (gain, shift))
        if "latent" in tensors:
            # On the latent's own grid: enlarging by repetition and projecting commute.
            scale, added = (
                F.linear(
                    *(tensors[name].to(gain.dtype) for name in ("latent", f"{role}_weight", f"{role}_bias"))
                )
                for role in ("scale", "shift")
            )
            gain, shift = gain * scale, torch.addcmul(added, shift, scale)
        return {**tensors, "gain": gain, "shift": shift}

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        frames = slice(first, first + x.shape[1]) if "latent" in tensors else slice(None)
        return ops.modulate(x, tensors["gain"][:, frames], tensors["shift"][:, frames])

    def backward(self, x: Tensor, gradient: Tensor, prepared: Tensors, names: list[str]) -> dict[str, Tensor]:
        """Turn the result's `gradient` into that of `x`, and return those of the tensors named.

        `prepared` was made with gradients on, from leaves that include the statistics.
        """
        terms = prepared["gain"], prepared["shift"]
        leaves = [prepared[name] for name in ("mean", "variance", *names)]
        of_mean, of_variance, *found = torch.autograd.grad(
            terms, leaves, ops.modulation_gradients(x, *terms, gradient)
        )
        count, width = x[0].numel() // self.groups, x.shape[4] // self.groups
        slope = of_variance * (2 / count)
        line = (slope, of_mean / count - slope * prepared["mean"])
        ops.unmodulate(
            x, *terms, gradient, *(term[:, :, None].expand(-1, -1, width).flatten(1) for term in line)
        )
        return dict(zip(names, found, strict=True))
