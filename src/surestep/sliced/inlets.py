"""The cheap work in front of a convolution. It is done again in the backward pass, so none of it is kept."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Mapping[str, Tensor]


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Inlet:
    """Passes frames through. `first` is the number, within the clip, of the first one of them."""

    # How many times the input's size the result is.
    growth = 1

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        return x


class Enlarge(Inlet):
    """To twice the height and width, by repeating."""

    growth = 4

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        samples, frames, height, width, channels = x.shape
        repeated = x[:, :, :, None, :, None].expand(samples, frames, height, 2, width, 2, channels)
        return repeated.reshape(samples, frames, 2 * height, 2 * width, channels)


class PadEnds(Inlet):
    """One row and one column of zeros, as downsamplers want."""

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        return F.pad(x, (0, 0, 0, 1, 0, 1))


class PixelNorm(Inlet):
    """Each position to a root mean square of one, times `gamma`, then SiLU."""

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        return F.silu(F.normalize(widened(x), dim=-1) * (widened(tensors["gamma"]) * x.shape[-1] ** 0.5))


@dataclass(frozen=True)
class FrameNorm(Inlet):
    """GroupNorm within each frame, with `gamma` and `beta`, then SiLU."""

    groups: int
    eps: float

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        grouped = widened(x).unflatten(-1, (self.groups, -1))
        variance, mean = torch.var_mean(grouped, (2, 3, 5), correction=0, keepdim=True)
        return F.silu(_normalise(grouped, mean, variance + self.eps, tensors))


@dataclass(frozen=True)
class ClipNorm(Inlet):
    """GroupNorm by the whole clip's `mean` and `variance`, with `gamma` and `beta`, then SiLU.

    Given a `latent`, two projections of it scale and shift the norm's result. `latent_frames` says which of
    its frames each of the clip's lies in.
    """

    groups: int
    eps: float
    latent_frames: tuple[int, ...] = ()

    def __call__(self, x: Tensor, first: int, tensors: Tensors) -> Tensor:
        grouped = x.unflatten(-1, (self.groups, -1))
        normal = _normalise(grouped, tensors["mean"], tensors["variance"] + self.eps, tensors)
        if not self.latent_frames:
            return F.silu(normal)
        # On the latent's own grid: enlarging by repetition and projecting commute.
        frames = tensors["latent"].unbind(1)
        latent = widened(torch.stack([frames[at] for at in self.latent_frames[first:][: x.shape[1]]], 1))
        scale, shift = (
            F.linear(latent, widened(tensors[f"{name}_weight"]), widened(tensors[f"{name}_bias"]))
            for name in ("scale", "shift")
        )
        cells = normal.unflatten(3, (latent.shape[3], -1)).unflatten(2, (latent.shape[2], -1))
        modulated = torch.addcmul(shift[:, :, :, None, :, None], cells, scale[:, :, :, None, :, None])
        return F.silu(modulated.reshape(x.shape))

    def statistics(self, x: Tensor, frames_a_slice: int) -> dict[str, Tensor]:
        by_frame = [
            torch.var_mean(widened(piece), (2, 3, 5), correction=0, keepdim=True)
            for piece in x.unflatten(-1, (self.groups, -1)).split(frames_a_slice, 1)
        ]
        variances, means = (torch.cat(pieces, 1) for pieces in zip(*by_frame, strict=True))
        between_frames, mean = torch.var_mean(means, 1, correction=0, keepdim=True)
        return {"mean": mean, "variance": variances.mean(1, keepdim=True) + between_frames}

    def add_gradient_of_statistics(
        self, x_gradient: Tensor, x: Tensor, mean: Tensor, gradients: Tensors, frames_a_slice: int
    ) -> None:
        count = x[0].numel() // self.groups
        offset, slope = gradients["mean"] / count, 2 * gradients["variance"] / count
        slices = (clip.unflatten(-1, (self.groups, -1)).split(frames_a_slice, 1) for clip in (x_gradient, x))
        for total, piece in zip(*slices, strict=True):
            total += torch.addcmul(offset, piece - mean, slope)


def _normalise(grouped: Tensor, mean: Tensor, variance: Tensor, tensors: Tensors) -> Tensor:
    gamma, beta = (tensors[name].view(grouped.shape[-2:]) for name in ("gamma", "beta"))
    return torch.addcmul(beta, grouped - mean, gamma * variance.rsqrt()).flatten(-2)
