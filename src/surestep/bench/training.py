"""Updates of the CogVideoX VAE, by surestep's trainer and by plain diffusers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.bench.catalogue import TRAINING
from surestep.bench.measuring import cap_memory, steady_state_metrics
from surestep.bench.models import build_model, noise
from surestep.errors import SurestepError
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
        vae = build_model("cogvideox-vae", device, torch.float32, self._is_small).requires_grad_()
        clip = noise((1, 3, workload.frames, workload.side, workload.side), device, torch.float32).tanh()
        loss = _FULL_LOSS if workload.has_full_loss else _L1_AND_KL
        update = (
            _surestep_update(vae, clip, loss) if method == "surestep" else _checkpointed_update(vae, clip)
        )
        return steady_state_metrics(update, device, repeats=3)


def _surestep_update(vae: Any, clip: Tensor, loss: LossSettings) -> Callable[[], None]:
    settings = TrainerSettings(precision="bf16" if clip.is_cuda else "32")
    lpips = Lpips(None) if loss.perceptual_weight else None
    trainer = Trainer(vae, lpips, loss, settings, Ranks(clip.device), _LEARNING_RATE, decay=0.9999)

    def update() -> None:
        if not trainer.update([Batch(clip, [0])], step=0).was_taken:
            raise SurestepError("the gradient was not finite")

    return update


def _checkpointed_update(vae: Any, clip: Tensor) -> Callable[[], None]:
    vae.train().enable_gradient_checkpointing()
    adam = torch.optim.AdamW(vae.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=clip.is_cuda or None)

    def update() -> None:
        with torch.autocast(clip.device.type, torch.bfloat16, enabled=clip.is_cuda):
            posterior = vae.encode(clip).latent_dist
            fake = vae.decode(posterior.sample()).sample
        ((fake - clip).abs().sum() / clip.shape[2] + _KL_WEIGHT * posterior.kl().sum()).backward()
        adam.step()
        adam.zero_grad()

    return update
