"""Everything that is read and checked before the first step, so that a mistake stops the run at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from surestep.train import summary
from surestep.train.capacity import capacity_of
from surestep.train.config.settings import Settings, count_batches
from surestep.train.data.entries import Entry, describe_entries, find_entries
from surestep.train.data.schedule import Sample, Schedule, fixed_batches
from surestep.train.losses.lpips import Lpips, load_lpips
from surestep.train.memory import MemoryModel
from surestep.train.ranks import Ranks
from surestep.train.trainer import STEPS_PER_UPDATE
from surestep.train.weights import build_vae, read_start

_MAX_DEFAULT_WORKERS = 32


@dataclass
class Plan:
    settings: Settings
    vae: Any
    lpips: Lpips | None
    source_config: dict[str, Any]
    schedule: Schedule
    validation: list[list[Sample]]
    learning_rate: float
    file_lists: dict[str, str]  # so that a resumed run can say that one has changed
    will_offload: bool = False

    @property
    def workers(self) -> int:
        loader = self.settings.loader
        return (
            min(2 * loader.batch_size, _MAX_DEFAULT_WORKERS)
            if loader.num_workers is None
            else loader.num_workers
        )

    def last_update(self, updates: int = 0, position: int = 0) -> int | None:
        """Where the limits of steps and epochs end a run that has come so far."""
        trainer, limits = self.settings.trainer, []
        if trainer.max_steps >= 0:
            limits.append(math.ceil(trainer.max_steps / STEPS_PER_UPDATE))
        if trainer.max_epochs is not None and trainer.max_epochs >= 0:
            batches_left = trainer.max_epochs * self.schedule.batches_per_epoch - position
            limits.append(updates + math.ceil(batches_left / trainer.accumulate_grad_batches))
        return min(limits, default=None)


def prepare(settings: Settings, ranks: Ranks, will_train: bool, log: Callable[[str], None]) -> Plan:
    entries, held_out = find_entries(settings.train, settings.validation, log, settings.images_only)
    capacity = capacity_of(ranks.device, will_train, settings.vram)
    tensors, source_config = read_start(settings.model)
    torch.manual_seed(settings.seed)  # Every rank starts from the same weights.
    vae = build_vae(settings.model, tensors, source_config, capacity)
    _describe_start(settings, vae, entries, held_out, bool(source_config), log)
    summary.fit_clips(settings.train, entries, vae, settings, log)
    file_lists = {"The training list": describe_entries(entries, settings.train)}
    if settings.validation is not None:
        file_lists["The validation list"] = describe_entries(held_out, settings.validation)
        summary.fit_clips(settings.validation, held_out, vae, settings, log)
    memory = MemoryModel(vae, settings)
    summary.require_fit(memory, settings, entries, held_out, capacity)
    if will_train and capacity.can_offload:
        summary.require_ram(memory, settings, entries, capacity.nbytes, ranks.local_world_size)
    lpips = load_lpips(settings.vgg_weights, tensors, log) if settings.loss.perceptual_weight else None
    trainer, batch_size = settings.trainer, settings.loader.batch_size * ranks.world_size
    schedule = Schedule(entries, batch_size, settings.seed, trainer.limit_train_batches)
    validation_clips = batch_size * count_batches(
        trainer.limit_val_batches, math.ceil(len(held_out) / batch_size)
    )
    validation = fixed_batches(held_out[:validation_clips])
    plan = Plan(
        settings,
        vae,
        lpips,
        source_config,
        schedule,
        validation,
        summary.choose_learning_rate(settings, ranks, log),
        file_lists,
    )
    summary.describe_length(settings, plan.last_update(), schedule.batches_per_epoch, log)
    free_vram = _free_vram(settings.vram, ranks.device, will_train, log)
    plan.will_offload = summary.describe_memory(
        vae, memory, settings, entries, free_vram, log, ranks.local_world_size
    )
    return plan


def _free_vram(
    vram: int | None, device: torch.device, will_train: bool, log: Callable[[str], None]
) -> int | None:
    free = summary.free_memory(device)
    if vram is None:
        return free
    if not will_train:
        return vram
    if free is None:
        log("--vram has no effect without a GPU.")
        return None
    return min(free, vram)


def _describe_start(
    settings: Settings,
    vae: Any,
    entries: list[Entry],
    held_out: list[Entry],
    has_config: bool,
    log: Callable[[str], None],
) -> None:
    model, videos = settings.model, sum(entry.is_video for entry in entries)
    log(
        f"{model.class_name}, {vae.num_parameters():,} weights, from {model.weights or 'random values'}. "
        f"Videos: {videos:,}; images: {len(entries) - videos:,}; files for validation: {len(held_out):,}."
    )
    if model.weights and not has_config:
        log(
            "With no config.json of this class beside the weights, the export has the default scaling_factor."
        )
    if model.weights and model.trains_encoder:
        log(
            "Training the encoder moves the latent space under any diffusion model that uses it. "
            "model.params.train_decoder_only=true avoids that."
        )
