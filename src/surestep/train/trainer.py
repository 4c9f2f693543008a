"""One update of the VAE and its discriminators, staged so that no two large graphs are alive at once."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from surestep.recompute.families import family_of
from surestep.recompute.offload import Offloading, make_room
from surestep.train.config.settings import LossSettings, TrainerSettings
from surestep.train.data.loading import Batch
from surestep.train.losses import terms
from surestep.train.losses.discriminators import build_discriminators, match_stored_depth
from surestep.train.losses.lpips import Lpips
from surestep.train.memory import loss_bytes
from surestep.train.optimizer import Optimizer
from surestep.train.ranks import Ranks

# Lightning counts each optimizer's call as a step, and EasyAnimate has two optimizers.
STEPS_PER_UPDATE = 2
# What the loss makes of the clip's size: the reconstruction in fp32, its gradients, and their sum.
_GRADIENTS_OF_THE_CLIP = 4
Scalars = dict[str, Tensor]


class Update(NamedTuple):
    scalars: dict[str, float]
    reconstruction: Tensor  # of the last batch
    was_taken: bool


class Trainer:
    def __init__(
        self,
        vae: Any,
        lpips: Lpips | None,
        loss: LossSettings,
        settings: TrainerSettings,
        ranks: Ranks,
        learning_rate: float,
        decay: float,
    ) -> None:
        self.vae, self._family = vae.to(ranks.device), family_of(type(vae))
        self._loss, self._ranks = loss, ranks
        placed = partial(torch.nn.Module.to, device=ranks.device, dtype=vae.dtype)
        self.lpips: Any = None if lpips is None else placed(lpips)
        self.discriminators: Any = (
            placed(build_discriminators(loss.disc_num_layers, self._family.is_for_images))
            if loss.disc_factor
            else None
        )
        half = torch.float16 if settings.precision == "16" else torch.bfloat16
        self.autocast = partial(torch.autocast, ranks.device.type, half, enabled=settings.precision != "32")
        # The VAE's loss is a sum over a frame, so its gradients are large as they are.
        self.optimizers = {"vae": Optimizer(vae, learning_rate, settings, ranks, scale=2.0**-2)}
        self._discriminators_optimizer = partial(
            Optimizer, learning_rate=learning_rate, settings=settings, ranks=ranks, scale=2.0**12
        )
        if self.discriminators is not None:
            self.optimizers["discriminators"] = self._discriminators_optimizer(self.discriminators)
        self.has_unfinished_update = False  # An error has left `update` after the VAE's step.
        self._trained = self.optimizers["vae"].weights
        self._ema = ema = {name: weight.detach().clone() for name, weight in self._trained.items()}
        moments = self.optimizers["vae"].moments
        self.offloading = Offloading(state=lambda: [*ema.values(), *moments()])
        self._is_half = settings.precision != "32"
        self._update_ema = get_ema_multi_avg_fn(decay)
        # The adaptive weight needs this one's gradient even when the decoder is frozen.
        self._last_weight = vae.get_parameter(self._family.last_weight).requires_grad_()

    @property
    def ema(self) -> dict[str, Tensor]:
        self.offloading.fetch_state()
        return self._ema

    @torch.enable_grad()
    def update(self, batches: Sequence[Batch], step: int) -> Update:
        """`step` counts the optimizer calls so far."""
        rows = []
        for batch in batches:
            scalars, reconstruction = self.backward_vae(batch, 1 / len(batches), self._is_adversarial(step))
            rows.append(scalars)
        self.offloading.fetch_state()
        if was_taken := self.optimizers["vae"].step():
            self._update_ema(list(self.ema.values()), list(self._trained.values()), 0)
        self.has_unfinished_update = True
        if self._is_adversarial(step + 1):
            for row, batch in zip(rows, batches, strict=True):
                row |= self.backward_discriminators(batch, 1 / len(batches))
            self.optimizers["discriminators"].step()
        elif self.discriminators is not None:
            self.optimizers["discriminators"].idle()
        means = torch.stack(
            [torch.stack([value.detach().float() for value in row.values()]) for row in rows]
        ).mean(0)
        self._ranks.average([means])
        update = Update(dict(zip(rows[0], means.tolist(), strict=True)), reconstruction, was_taken)
        self.has_unfinished_update = False
        return update

    @torch.no_grad()
    def reconstruct(self, batch: Batch, draw: int | None = None) -> Tensor:
        """From the posterior's mean, or from its `draw`th sample."""
        mean, log_variance = terms.split_moments(self._encode(batch.clips))
        return self._decode(mean if draw is None else _sample(mean, log_variance, batch.seeds, draw))

    def backward_vae(self, batch: Batch, fraction: float, is_adversarial: bool) -> tuple[Scalars, Tensor]:
        """Add `fraction` of the batch's gradient to the VAE's."""
        loss, real, scaler = self._loss, batch.clips, self.optimizers["vae"].scaler
        with torch.no_grad():  # The encoder runs again once the decoder's activations are gone.
            moments = self._encode(real)
        mean, log_variance = terms.split_moments(moments.requires_grad_())
        fake = self._decode(_sample(mean, log_variance, batch.seeds, draw=0))
        kl, outliers = (
            terms.kl_divergence(mean, log_variance),
            terms.outlier_penalty(mean, loss.outlier_penalty_loss_r),
        )
        regularizer = loss.kl_weight * kl + loss.outlier_penalty_loss_weight * outliers

        self._make_room_for_loss(real, is_adversarial)
        error, gradient = terms.reconstruction_error(real, fake, loss, self.lpips, self.autocast)
        per_frame = math.exp(-loss.logvar_init) / (real.shape[0] * real.shape[2])
        nll = error * per_frame + loss.logvar_init * real[0, :, 0].numel()
        gradient *= per_frame
        scalars = {
            "total_loss": nll + regularizer.detach(),
            "nll_loss": nll,
            "rec_loss": error / real.numel(),
        }
        scalars |= {"kl_loss": kl.detach(), "outlier_loss": outliers.detach()}
        if is_adversarial:
            g_loss, g_gradient = terms.generator_loss(fake, self.discriminators.values(), self.autocast)
            nll_norm = self._last_weight_gradient_norm(fake, scaler.scale(gradient)) / scaler.get_scale()
            g_norm = self._last_weight_gradient_norm(fake, g_gradient) / terms.GAN_LOSS_SCALE
            weight = loss.disc_weight * (nll_norm / (g_norm + 1e-4)).clamp(0, 1e4)
            gradient += weight * loss.disc_factor / terms.GAN_LOSS_SCALE * g_gradient
            scalars["total_loss"] += weight * loss.disc_factor * g_loss
            scalars |= {"g_loss": g_loss, "d_weight": weight}

        trained = list(self._trained.values())
        gradients = [
            scaler.scale(fraction * gradient).to(fake.dtype),
            scaler.scale(torch.full_like(regularizer, fraction)),
        ]
        torch.autograd.backward([fake, regularizer], gradients, inputs=[moments, *trained])
        if any(name.startswith("encoder.") for name in self._trained):
            self._encode(real).backward(moments.grad)
        return scalars, fake.detach()

    def backward_discriminators(self, batch: Batch, fraction: float) -> Scalars:
        """Against a new reconstruction, by the VAE as the update has left it."""
        scalars: Scalars = {"disc_loss": batch.clips.new_zeros(())}
        for label, clips in {"real": batch.clips, "fake": self.reconstruct(batch, draw=1)}.items():
            self._make_room_for_loss(clips, is_adversarial=True)
            for name, discriminator in self.discriminators.items():
                with self.autocast():
                    logits = discriminator(clips)
                error = self._loss.disc_factor * terms.discriminator_loss(
                    logits, label == "real", self._loss.disc_loss
                )
                self.optimizers["discriminators"].scaler.scale(fraction * error).backward()
                scalars["disc_loss"] += error.detach()
                scalars[f"logits_{label}" + "_3d" * (name == "clips")] = logits.detach().mean()
        return scalars

    def state_dict(self) -> dict[str, Any]:
        self.offloading.fetch_state()
        return {
            "state_dict": self.vae.state_dict(),  # Under this name EasyAnimate loads it too.
            "ema": self.ema,
            "discriminators": {} if self.discriminators is None else self.discriminators.state_dict(),
            # Format 1 spells this key so.
            "optimisers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.offloading.fetch_state()
        self.vae.load_state_dict(saved["state_dict"])
        for name, ema in self.ema.items():
            ema.copy_(saved["ema"].get(name, saved["state_dict"][name]))
        if self.discriminators is not None and saved["discriminators"]:
            if match_stored_depth(self.discriminators, saved["discriminators"]):
                self.optimizers["discriminators"] = self._discriminators_optimizer(self.discriminators)
            self.discriminators.load_state_dict(saved["discriminators"])
        for name in self.optimizers.keys() & saved["optimisers"].keys():
            self.optimizers[name].load_state_dict(saved["optimisers"][name])

    def _is_adversarial(self, step: int) -> bool:
        return self.discriminators is not None and step >= self._loss.disc_start

    def _encode(self, clips: Tensor) -> Tensor:
        with self.autocast(), self.offloading.on(self._ranks.device):
            return self._family.encode(self.vae, clips)

    def _decode(self, latent: Tensor) -> Tensor:
        with self.autocast(), self.offloading.on(self._ranks.device):
            return self._family.decode(self.vae, latent)

    def _make_room_for_loss(self, clips: Tensor, is_adversarial: bool) -> None:
        samples, _, frames, height, width = clips.shape
        networks = loss_bytes(samples * frames, height * width, self.lpips is not None, is_adversarial)
        with self.offloading.on(self._ranks.device):
            make_room(networks * (1 if self._is_half else 2) + _GRADIENTS_OF_THE_CLIP * clips.nbytes)

    def _last_weight_gradient_norm(self, fake: Tensor, gradient: Tensor) -> Tensor:
        return torch.autograd.grad(fake, self._last_weight, gradient.to(fake.dtype), retain_graph=True)[
            0
        ].norm()


def _sample(mean: Tensor, log_variance: Tensor, seeds: list[int], draw: int) -> Tensor:
    """Each clip's noise follows from its own seed, whichever rank or batch it is in."""
    generators = (torch.Generator().manual_seed(seed ^ draw) for seed in seeds)
    noise = torch.stack([torch.randn(mean.shape[1:], generator=generator) for generator in generators])
    return mean + (log_variance / 2).exp() * noise.to(mean)
