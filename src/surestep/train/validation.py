"""PSNR, SSIM and LPIPS of reconstructions from the posterior's mean, on crops that never change."""

from collections.abc import Callable
from contextlib import closing

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.train.config.settings import ClipSettings
from surestep.train.data.loading import Tally, read_batches
from surestep.train.data.schedule import Ticket
from surestep.train.learner import Learner
from surestep.train.losses.lpips import frames_in_pieces
from surestep.train.ranks import Ranks

_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5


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


def psnr(real: Tensor, fake: Tensor) -> Tensor:
    return -10 * ((real - fake) / 2).square().mean().clamp_min(1e-10).log10()


def ssim(real: Tensor, fake: Tensor) -> Tensor:
    """Of each pair of pictures, with the Gaussian window of Wang et al., 2004."""
    side = min(_SSIM_WINDOW, *real.shape[2:])
    # In float64: variances are differences of near-equal means, and a card would take those in TF32.
    taps = (
        (-((torch.arange(side).double() - (side - 1) / 2) ** 2) / (2 * _SSIM_SIGMA**2))
        .softmax(0)
        .to(real.device)
    )

    def local_mean(pictures: Tensor) -> Tensor:
        planes = pictures.flatten(0, 1)[:, None]
        return F.conv2d(F.conv2d(planes, taps.view(1, 1, -1, 1)), taps.view(1, 1, 1, -1))

    x, y = (real.double() + 1) / 2, (fake.double() + 1) / 2
    x_mean, y_mean = local_mean(x), local_mean(y)
    product, squares = x_mean * y_mean, x_mean.square() + y_mean.square()
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (local_mean(x * y) - product) + 0.03**2) / (
        local_mean(x * x + y * y) - squares + 0.03**2
    )
    return (brightness * structure).view(len(real), -1).mean(1).float()
