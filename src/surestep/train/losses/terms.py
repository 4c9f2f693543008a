"""The terms of the loss. Those on the reconstruction come with their gradient, and leave no graph behind."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surestep.recompute.prologues import upcast
from surestep.train.config.settings import LossSettings
from surestep.train.losses.lpips import Lpips, frame_chunks

Autocast = Callable[[], AbstractContextManager[Any]]
# A mean of logits gives each pixel a gradient too small for fp16. A power of two changes no digit.
GAN_LOSS_SCALE = 1024.0


def split_moments(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior's mean and log-variance."""
    mean, log_variance = upcast(moments).chunk(2, 1)
    return mean, log_variance.clamp(-30, 20)


def kl_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    return (mean.square() + log_variance.exp() - 1 - log_variance).sum() / (2 * len(mean))


def outlier_penalty(mean: Tensor, deviations: float) -> Tensor:
    if mean[0, 0, 0].numel() == 1:  # One position has no spread.
        return mean.new_zeros(())
    spread, centre = torch.std_mean(mean, (3, 4), keepdim=True)
    return F.relu((mean - centre).abs() - deviations * spread).mean()


def reconstruction_error(
    real: Tensor, fake: Tensor, settings: LossSettings, lpips: Lpips | None, autocast: Autocast
) -> tuple[Tensor, Tensor]:
    """The sum of the error over every element, and its gradient."""
    errors: list[Tensor] = []
    gradients: list[Tensor] = []
    for target, piece in zip(frame_chunks(real), frame_chunks(fake.detach()), strict=True):
        piece = upcast(piece).detach().requires_grad_()
        difference = piece - target
        error = (
            settings.l1_loss_weight * difference.abs() + settings.l2_loss_weight * difference.square()
        ).sum()
        if lpips is not None:
            with autocast():
                distances = lpips(target, piece)
            error = error + settings.perceptual_weight * target[0].numel() * distances.sum()
        gradients += torch.autograd.grad(error, piece)
        errors.append(error.detach())
    return torch.stack(errors).sum(), torch.cat(gradients).unflatten(0, (len(real), -1)).transpose(1, 2)


def generator_loss(
    fake: Tensor, discriminators: Iterable[nn.Module], autocast: Autocast
) -> tuple[Tensor, Tensor]:
    """The generator's GAN loss, and `GAN_LOSS_SCALE` times its gradient."""
    fake = upcast(fake).detach().requires_grad_()
    total = fake.new_zeros(())
    for discriminator in discriminators:
        with autocast():
            error = -upcast(discriminator(fake)).mean()
        (GAN_LOSS_SCALE * error).backward(inputs=[fake])
        total += error.detach()
    assert fake.grad is not None
    return total, fake.grad


def discriminator_loss(logits: Tensor, is_real: bool, disc_loss: str) -> Tensor:
    """One half of a discriminator's loss."""
    signed = -upcast(logits) if is_real else upcast(logits)
    return (F.relu(1 + signed) if disc_loss == "hinge" else F.softplus(signed)).mean() / 2
