"""PSNR, SSIM and LPIPS of reconstructions from the posterior's mean, on crops that never change."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from surestep.train.config.settings import ClipSettings
from surestep.train.data.loading import Tally, read_batches
from surestep.train.data.schedule import Ticket
from surestep.train.learner import Learner
from surestep.train.losses.lpips import frames_in_pieces
from surestep.train.ranks import Ranks
from surestep.utils.metrics import psnr, ssim


@torch.no_grad()
def validate(
    learner: Learner,
    batches: list[list[Ticket]],
    settings: ClipSettings,
    workers: int,
    ranks: Ranks,
    tally: Tally,
    should_stop: Callable[[], bool],
) -> tuple[dict[str, float], tuple[Tensor, Tensor] | None]:
    """The means over the clips, or none if it was cut short; and the first clip with its reconstruction."""
    names = ["psnr", "ssim"] + ["lpips"] * (learner.lpips is not None)
    sums, example = torch.zeros(len(names) + 1, dtype=torch.float64, device=ranks.device), None
    mine = batches[ranks.rank :: ranks.count]
    with closing(read_batches(mine, settings, min(workers, len(mine)))) as readings:
        for reading in readings:
            if should_stop():
                break
            tally.note(reading)
            if reading.pixels is not None:
                batch = reading.on(ranks.device)
                fake = learner.reconstruct(batch).float().clamp(-1, 1)
                sums += torch.stack([*_measure(learner, batch.clips, fake), fake.new_ones(())])
                example = example or (batch.clips, fake)
    *totals, count = ranks.sum(sums).tolist()
    if ranks.any(should_stop())[0] or not count:
        return {}, None
    return {name: total / count for name, total in zip(names, totals, strict=True)}, example


def _measure(learner: Learner, real: Tensor, fake: Tensor) -> list[Tensor]:
    pairs = list(zip(frames_in_pieces(real), frames_in_pieces(fake), strict=True))
    figures = [psnr(real, fake), torch.cat([ssim(*pair) for pair in pairs]).mean()]
    if learner.lpips is not None:
        with learner.autocast():
            figures.append(torch.cat([learner.lpips(*pair) for pair in pairs]).mean())
    return figures
