"""Updates of a VAE, by surestep's trainer and by plain diffusers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.bench.catalogue import TRAINING
from surestep.bench.measuring import cap_memory, steady_state_metrics
from surestep.bench.models import build_model, noise
from surestep.errors import SurestepError
from surestep.recompute.families import family_of
from surestep.train.allocator import limit_vram
from surestep.train.config.settings import LossSettings, TrainerSettings
from surestep.train.data.loading import Batch
from surestep.train.losses.lpips import Lpips
from surestep.train.ranks import Ranks
from surestep.train.trainer import Trainer

_LEARNING_RATE, _KL_WEIGHT = 1e-5, 1e-6
_FULL_LOSS = LossSettings(disc_start=0, kl_weight=_KL_WEIGHT, l2_loss_weight=0.1, disc_weight=0.5)
_L1_AND_KL = LossSettings(
    disc_start=0, kl_weight=_KL_WEIGHT, perceptual_weight=0, disc_factor=0, outlier_penalty_loss_weight=0
)


class TrainingBenchmark:
    def __init__(self, workload: str, device: str) -> None:
        self._is_small, self._workload = workload.startswith("small"), TRAINING[workload]
        self._device = torch.device(device)

    def measure(self, method: str) -> dict[str, Any]:
        workload, device = self._workload, self._device
        if workload.cap_gib is not None:
            cap_memory(device, workload.cap_gib)
        if workload.vram_gib is not None:
            limit_vram(device, workload.vram_gib * 2**30)
        vae = build_model(workload.vae, device, torch.float32, self._is_small).requires_grad_()
        shape = workload.batch_size, 3, workload.frames, workload.side, workload.side
        clip = noise(shape, device, torch.float32).tanh()
        loss = _FULL_LOSS if workload.has_full_loss else _L1_AND_KL
        update = _surestep_update(vae, clip, loss) if method == "surestep" else _diffusers_update(vae, clip)
        return steady_state_metrics(update, device, repeats=3)


def _surestep_update(vae: Any, clip: Tensor, loss: LossSettings) -> Callable[[], None]:
    settings = TrainerSettings(precision="bf16" if clip.is_cuda else "32")
    lpips = Lpips(None) if loss.perceptual_weight else None
    trainer = Trainer(vae, lpips, loss, settings, Ranks(clip.device), _LEARNING_RATE, decay=0.9999)

    def update() -> None:
        if not trainer.update([Batch(clip, list(range(len(clip))))], step=0).was_taken:
            raise SurestepError("the gradient was not finite")

    return update


def _diffusers_update(vae: Any, clip: Tensor) -> Callable[[], None]:
    if vae.train()._supports_gradient_checkpointing:  # Wan's VAE has none.
        vae.enable_gradient_checkpointing()
    frames = len(clip) * clip.shape[2]
    sample = clip.squeeze(2) if family_of(type(vae)).is_for_images else clip
    adam = torch.optim.AdamW(vae.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=clip.is_cuda or None)

    def update() -> None:
        with torch.autocast(clip.device.type, torch.bfloat16, enabled=clip.is_cuda):
            posterior = vae.encode(sample).latent_dist
            fake = vae.decode(posterior.sample()).sample
        ((fake - sample).abs().sum() / frames + _KL_WEIGHT * posterior.kl().sum() / len(clip)).backward()
        adam.step()
        adam.zero_grad()

    return update
