"""One update of the VAE and its discriminators, staged so that no two large graphs are alive at once."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from surestep.recompute.families import family_of
from surestep.train.config.settings import LossSettings, TrainerSettings
from surestep.train.data.loading import Batch
from surestep.train.losses import terms
from surestep.train.losses.discriminators import build_discriminators
from surestep.train.losses.lpips import Lpips
from surestep.train.optimiser import Optimiser
from surestep.train.ranks import Ranks

# Lightning counts each optimiser's call as a step, and EasyAnimate has two optimisers.
STEPS_AN_UPDATE = 2
Scalars = dict[str, Tensor]


class Update(NamedTuple):
    scalars: dict[str, float]
    reconstruction: Tensor  # of the last batch
    was_taken: bool


class Learner:
    def __init__(
        self,
        vae: Any,
        lpips: Lpips | None,
        loss: LossSettings,
        trainer: TrainerSettings,
        ranks: Ranks,
        rate: float,
        decay: float,
    ) -> None:
        self.vae, self._family = vae.to(ranks.device), family_of(type(vae))
        self._loss, self._ranks = loss, ranks
        placed = partial(torch.nn.Module.to, device=ranks.device, dtype=vae.dtype)
        self.lpips: Any = None if lpips is None else placed(lpips)
        self.judges: Any = placed(build_discriminators(loss.disc_num_layers)) if loss.disc_factor else None
        half = torch.float16 if trainer.precision == "16" else torch.bfloat16
        self.autocast = partial(torch.autocast, ranks.device.type, half, enabled=trainer.precision != "32")
        # The VAE's loss is a sum over a frame, so its gradients are large as they are.
        self.optimisers = {"vae": Optimiser(vae, rate, trainer, ranks, scale=2.0**-2)}
        if self.judges is not None:
            self.optimisers["discriminators"] = Optimiser(self.judges, rate, trainer, ranks, scale=2.0**12)
        self._trained = self.optimisers["vae"].weights
        self.average = {name: weight.detach().clone() for name, weight in self._trained.items()}
        self._blend = get_ema_multi_avg_fn(decay)
        # The adaptive weight needs this one's gradient even when the decoder is frozen.
        self._last_weight = vae.get_parameter(self._family.last_weight).requires_grad_()

    @torch.enable_grad()
    def update(self, batches: Sequence[Batch], step: int) -> Update:
        """`step` counts the optimiser calls so far."""
        rows = []
        for batch in batches:
            scalars, reconstruction = self.backward_vae(batch, 1 / len(batches), self._is_adversarial(step))
            rows.append(scalars)
        if was_taken := self.optimisers["vae"].step():
            self._blend(list(self.average.values()), list(self._trained.values()), 0)
        if self._is_adversarial(step + 1):
            for row, batch in zip(rows, batches, strict=True):
                row |= self.backward_judges(batch, 1 / len(batches))
            self.optimisers["discriminators"].step()
        elif self.judges is not None:
            self.optimisers["discriminators"].idle()
        means = torch.stack(
            [torch.stack([value.detach().float() for value in row.values()]) for row in rows]
        ).mean(0)
        self._ranks.average([means])
        return Update(dict(zip(rows[0], means.tolist(), strict=True)), reconstruction, was_taken)

    @torch.no_grad()
    def reconstruct(self, batch: Batch, draw: int | None = None) -> Tensor:
        """From the posterior's mean, or from its `draw`th sample."""
        mean, log_variance = terms.split_moments(self._encode(batch.clips))
        return self._decode(mean if draw is None else _sample(mean, log_variance, batch.seeds, draw))

    def backward_vae(self, batch: Batch, share: float, is_adversarial: bool) -> tuple[Scalars, Tensor]:
        """Add `share` of the batch's gradient to the VAE's."""
        loss, real, scaler = self._loss, batch.clips, self.optimisers["vae"].scaler
        with torch.no_grad():  # The encoder runs again once the decoder's activations are gone.
            moments = self._encode(real)
        mean, log_variance = terms.split_moments(moments.requires_grad_())
        fake = self._decode(_sample(mean, log_variance, batch.seeds, draw=0))
        kl, outliers = (
            terms.kl_divergence(mean, log_variance),
            terms.outlier_penalty(mean, loss.outlier_penalty_loss_r),
        )
        regulariser = loss.kl_weight * kl + loss.outlier_penalty_loss_weight * outliers

        error, gradient = terms.reconstruction_error(real, fake, loss, self.lpips, self.autocast)
        per_frame = math.exp(-loss.logvar_init) / (real.shape[0] * real.shape[2])
        nll = error * per_frame + loss.logvar_init * real[0, :, 0].numel()
        gradient *= per_frame
        scalars = {
            "total_loss": nll + regulariser.detach(),
            "nll_loss": nll,
            "rec_loss": error / real.numel(),
        }
        scalars |= {"kl_loss": kl.detach(), "outlier_loss": outliers.detach()}
        if is_adversarial:
            fooling, raised = terms.adversarial_error(fake, self.judges.values(), self.autocast)
            nll_pull = self._pull_on_last_weight(fake, scaler.scale(gradient)) / scaler.get_scale()
            judges_pull = self._pull_on_last_weight(fake, raised) / terms.ADVERSARIAL_GAIN
            weight = loss.disc_weight * (nll_pull / (judges_pull + 1e-4)).clamp(0, 1e4)
            gradient += weight * loss.disc_factor / terms.ADVERSARIAL_GAIN * raised
            scalars["total_loss"] += weight * loss.disc_factor * fooling
            scalars |= {"g_loss": fooling, "d_weight": weight}

        trained = list(self._trained.values())
        flows = [
            scaler.scale(share * gradient).to(fake.dtype),
            scaler.scale(torch.full_like(regulariser, share)),
        ]
        torch.autograd.backward([fake, regulariser], flows, inputs=[moments, *trained])
        if any(name.startswith("encoder.") for name in self._trained):
            self._encode(real).backward(moments.grad)
        return scalars, fake.detach()

    def backward_judges(self, batch: Batch, share: float) -> Scalars:
        """Against a new reconstruction, by the VAE as the update has left it."""
        scalars: Scalars = {"disc_loss": batch.clips.new_zeros(())}
        for kind, clips in {"real": batch.clips, "fake": self.reconstruct(batch, draw=1)}.items():
            for name, judge in self.judges.items():
                with self.autocast():
                    logits = judge(clips)
                error = self._loss.disc_factor * terms.judging_error(
                    logits, kind == "real", self._loss.disc_loss
                )
                self.optimisers["discriminators"].scaler.scale(share * error).backward()
                scalars["disc_loss"] += error.detach()
                scalars[f"logits_{kind}" + "_3d" * (name == "clips")] = logits.detach().mean()
        return scalars

    def state_dict(self) -> dict[str, Any]:
        return {
            "state_dict": self.vae.state_dict(),  # Under this name EasyAnimate loads it too.
            "ema": self.average,
            "discriminators": {} if self.judges is None else self.judges.state_dict(),
            "optimisers": {name: optimiser.state_dict() for name, optimiser in self.optimisers.items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.vae.load_state_dict(saved["state_dict"])
        for name, average in self.average.items():
            average.copy_(saved["ema"].get(name, saved["state_dict"][name]))
        if self.judges is not None and saved["discriminators"]:
            self.judges.load_state_dict(saved["discriminators"])
        for name in self.optimisers.keys() & saved["optimisers"].keys():
            self.optimisers[name].load_state_dict(saved["optimisers"][name])

    def _is_adversarial(self, step: int) -> bool:
        return self.judges is not None and step >= self._loss.disc_start

    def _encode(self, clips: Tensor) -> Tensor:
        with self.autocast():
            return self._family.encode(self.vae, clips)

    def _decode(self, latent: Tensor) -> Tensor:
        with self.autocast():
            return self._family.decode(self.vae, latent)

    def _pull_on_last_weight(self, fake: Tensor, gradient: Tensor) -> Tensor:
        return torch.autograd.grad(fake, self._last_weight, gradient.to(fake.dtype), retain_graph=True)[
            0
        ].norm()


def _sample(mean: Tensor, log_variance: Tensor, seeds: list[int], draw: int) -> Tensor:
    """Each clip's noise follows from its own seed, whichever process or batch it is in."""
    generators = (torch.Generator().manual_seed(seed ^ draw) for seed in seeds)
    noise = torch.stack([torch.randn(mean.shape[1:], generator=generator) for generator in generators])
    return mean + (log_variance / 2).exp() * noise.to(mean)
