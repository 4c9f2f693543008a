"""PSNR, SSIM and LPIPS of reconstructions from the posterior's mean, on crops that never change."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from surestep.train.config.settings import ClipSettings
from surestep.train.data.loading import FileProblems, read_batches
from surestep.train.data.schedule import Sample
from surestep.train.losses.lpips import frame_chunks
from surestep.train.ranks import Ranks
from surestep.train.trainer import Trainer
from surestep.utils.metrics import psnr, ssim


@torch.no_grad()
def validate(
    trainer: Trainer,
    batches: list[list[Sample]],
    settings: ClipSettings,
    workers: int,
    ranks: Ranks,
    problems: FileProblems,
    should_stop: Callable[[], bool],
) -> tuple[dict[str, float], tuple[Tensor, Tensor] | None]:
    """The means over the clips, or none if it was cut short; and the first clip with its reconstruction."""
    names = ["psnr", "ssim"] + ["lpips"] * (trainer.lpips is not None)
    sums, example = torch.zeros(len(names) + 1, dtype=torch.float64, device=ranks.device), None
    shard = batches[ranks.rank :: ranks.world_size]
    with closing(read_batches(shard, settings, min(workers, len(shard)))) as loaded_batches:
        for loaded in loaded_batches:
            if should_stop():
                break
            problems.note(loaded)
            if loaded.pixels is not None:
                batch = loaded.on(ranks.device)
                fake = trainer.reconstruct(batch).float().clamp(-1, 1)
                sums += torch.stack([*_measure(trainer, batch.clips, fake), fake.new_ones(())])
                example = example or (batch.clips, fake)
    *totals, count = ranks.sum(sums).tolist()
    if ranks.any(should_stop())[0] or not count:
        return {}, None
    return {name: total / count for name, total in zip(names, totals, strict=True)}, example


def _measure(trainer: Trainer, real: Tensor, fake: Tensor) -> list[Tensor]:
    pairs = list(zip(frame_chunks(real), frame_chunks(fake), strict=True))
    metrics = [psnr(real, fake), torch.cat([ssim(*pair) for pair in pairs]).mean()]
    if trainer.lpips is not None:
        with trainer.autocast():
            metrics.append(torch.cat([trainer.lpips(*pair) for pair in pairs]).mean())
    return metrics
