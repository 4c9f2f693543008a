"""The summary printed before a run, and the settings that are adjusted to the VAE and the batch."""

from collections.abc import Callable
from typing import Any

import torch

from surestep.errors import SurestepError
from surestep.recompute import host_memory
from surestep.recompute.families import family_of
from surestep.train.capacity import Capacity, ram_capacity
from surestep.train.config.settings import ClipSettings, Settings
from surestep.train.data.entries import Entry, clip_shapes
from surestep.train.losses import discriminators, lpips
from surestep.train.memory import MemoryModel
from surestep.train.ranks import Ranks
from surestep.train.trainer import STEPS_PER_UPDATE

Log = Callable[[str], None]
GIB = 2**30
# Beyond what is allocated: cuDNN's workspace, and the few gaps that the allocator leaves while it offloads.
_HEADROOM = 1.05


def fit_clips(clips: ClipSettings, entries: list[Entry], vae: Any, settings: Settings, log: Log) -> None:
    """Lengthen `clips` to a length that the VAE gives back, and refuse a size that it does not."""
    family, loss = family_of(type(vae)), settings.loss
    frame_step, size_step = family.frame_step(vae), family.size_step(vae)
    smallest = max(
        lpips.SMALLEST_SIDE * bool(loss.perceptual_weight),
        discriminators.smallest_side(loss.disc_num_layers) * bool(loss.disc_factor),
    )
    for key in sorted({"video_size" if entry.is_video else "size" for entry in entries}):
        if (side := getattr(clips, key)) % size_step or side < smallest:
            raise SurestepError(
                f"{key} is {side}; it must be a multiple of {size_step}, and at least {smallest}"
            )
    if family.is_for_images:
        if clips.video_len > 1 and any(entry.is_video for entry in entries):
            log("This is an image VAE, so it is given one random frame of a video at a time.")
        clips.video_len = 1
    elif extra := -(clips.video_len - 1) % frame_step:
        log(
            f"video_len {clips.video_len} of {clips.data_json_path} becomes {clips.video_len + extra}: "
            f"this VAE preserves the frame count only for 1 + a multiple of {frame_step}."
        )
        clips.video_len += extra


def require_fit(
    memory: MemoryModel, settings: Settings, entries: list[Entry], held_out: list[Entry], capacity: Capacity
) -> None:
    batch_size = settings.loader.batch_size
    for shape, keys in clip_shapes(entries, settings.train).items():
        least = memory.floor if capacity.can_offload else memory.peak
        capacity.require(least(batch_size, *shape), f"batch_size {batch_size} with {keys}")
    if settings.validation is not None:
        for shape, keys in clip_shapes(held_out, settings.validation).items():
            capacity.require(memory.validation_floor(*shape), f"validation with {keys}")


def require_ram(
    memory: MemoryModel, settings: Settings, entries: list[Entry], vram: int, processes: int
) -> None:
    batch_size = settings.loader.batch_size
    for shape, keys in clip_shapes(entries, settings.train).items():
        needed = processes * memory.offloaded(batch_size, *shape, vram)
        ram_capacity().require(needed, f"offloading batch_size {batch_size} with {keys}")


def choose_learning_rate(settings: Settings, ranks: Ranks, log: Log) -> float:
    base = settings.base_learning_rate
    if not settings.scale_lr:
        log(f"Learning rate: {base:g}.")
        return base
    accumulation, batch_size = settings.trainer.accumulate_grad_batches, settings.loader.batch_size
    learning_rate = base * accumulation * ranks.local_world_size * batch_size
    log(
        f"Learning rate: {learning_rate:g}, which is {base:g} × accumulation {accumulation} × processes per "
        f"node {ranks.local_world_size} × batch size {batch_size}. --scale_lr=False keeps {base:g}."
    )
    return learning_rate


def describe_length(settings: Settings, updates: int | None, batches_per_epoch: int, log: Log) -> None:
    trainer, loss = settings.trainer, settings.loss
    accumulation = trainer.accumulate_grad_batches
    if trainer.max_steps >= 0:
        batches = -(-trainer.max_steps // STEPS_PER_UPDATE) * accumulation
        log(f"max_steps {trainer.max_steps} means {batches:,} batches: both optimizers' steps count.")
    length = "has no step limit" if updates is None else f"ends at batch {updates * accumulation:,}"
    log(f"An epoch has {batches_per_epoch:,} batches, and the run {length}.")
    if loss.disc_factor:
        start = max(0, loss.disc_start) // STEPS_PER_UPDATE
        reach = ", which this run never reaches" if updates is not None and updates <= start else ""
        log(f"The GAN phase begins after batch {start * accumulation:,}{reach}.")


def describe_memory(
    vae: Any,
    model: MemoryModel,
    settings: Settings,
    entries: list[Entry],
    free_vram: int | None,
    log: Log,
    processes: int = 1,
) -> bool:
    """`free_vram` is in bytes. Returns whether the run is expected to offload."""
    batch_size = settings.loader.batch_size
    shapes = clip_shapes(entries, settings.train)
    peak, frames, side = max((model.peak(batch_size, *shape), *shape) for shape in shapes)
    log(
        f"Expected peak memory: about {peak / GIB:.1f} GiB per process for {batch_size} × {frames} frames of "
        f"{side}×{side}, GAN phase included. The resolution of the source files plays no part in it."
    )
    if free_vram is None or not (offloaded := model.offloaded(batch_size, frames, side, free_vram)):
        return False
    spare_ram = host_memory.spare_ram()

    def fits(shape: tuple[int, int, int]) -> bool:
        has_ram = processes * model.offloaded(*shape, free_vram) <= max(0, spare_ram)
        return has_ram and model.floor(*shape) * _HEADROOM <= free_vram

    log(
        f"To fit the {free_vram / GIB:.1f} GiB of free VRAM, each process will offload about "
        f"{offloaded / GIB:.1f} GiB to pinned RAM, of which {max(0, spare_ram) / GIB:.1f} GiB is free."
    )
    if not fits(shape := (batch_size, frames, side)):
        hint = " --precision=bf16 nearly halves it." if settings.trainer.precision == "32" else ""
        log(
            f"That may not fit. However much is offloaded, about {model.floor(*shape) / GIB:.1f} GiB stays "
            f"in VRAM. {_advise(vae, shape, fits)}{hint}"
        )
    return True


def _advise(vae: Any, shape: tuple[int, int, int], fits: Callable[[tuple[int, int, int]], bool]) -> str:
    family, (batch_size, frames, side) = family_of(type(vae)), shape
    frame_step, size_step = family.frame_step(vae), family.size_step(vae)
    smaller = (
        ((f"batch_size {fewer}", (fewer, frames, side)) for fewer in range(batch_size - 1, 0, -1)),
        (
            (f"video_len {fewer}", (batch_size, fewer, side))
            for fewer in range(frames - frame_step, 1, -frame_step)
        ),
        (
            (f"a size of {less}", (batch_size, frames, less))
            for less in range(side - size_step, 0, -size_step)
        ),
    )
    fitting = [next((text for text, less in ways if fits(less)), "") for ways in smaller]
    if any(fitting):
        return f"Any one of these should fit: {', '.join(filter(None, fitting))}."
    return "Lowering just one of batch_size, video_len and the size would not be enough."


def free_memory(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return int(min(free, total * torch.cuda.get_per_process_memory_fraction(device)))
