"""Train a small VAE on one clip, by surestep's trainer and by plain autograd, and compare their PSNR.

python scripts/learning_curve.py CLIP.mp4 > benchmarks/learning-curve.json
"""

import copy
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from diffusers import AutoencoderKLCogVideoX
from torch import Tensor

from surestep.train.config.settings import LossSettings, TrainerSettings
from surestep.train.data.loading import Batch
from surestep.train.ranks import Ranks
from surestep.train.trainer import Trainer
from surestep.train.validation import psnr

UPDATES, EVERY, LEARNING_RATE = 1200, 150, 5e-4
FRAMES, SIDE, HEIGHT, WIDTH = 17, 32, 72, 128
LOSS = LossSettings(0, kl_weight=1e-6, perceptual_weight=0, disc_factor=0, outlier_penalty_loss_weight=0)


def read_clip(path: str) -> Tensor:
    with av.open(path) as container:
        frames = [
            frame.reformat(WIDTH, HEIGHT, "rgb24", interpolation="AREA").to_ndarray()
            for frame in container.decode(video=0)
        ]
    return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)[None] / 127.5 - 1


def random_crops(clip: Tensor) -> Iterator[Tensor]:
    random = np.random.default_rng(0)
    while True:
        first, top, left = random.integers(np.subtract(clip.shape[2:], (FRAMES, SIDE, SIDE)) + 1)
        yield clip[:, :, first : first + FRAMES, top : top + SIDE, left : left + SIDE]


def plain_update(vae: Any, adam: torch.optim.Optimizer, clip: Tensor, seed: int) -> None:
    mean, log_variance = vae.encoder(clip)[0].chunk(2, 1)
    noise = torch.randn(mean.shape[1:], generator=torch.Generator().manual_seed(seed))
    fake = vae.decoder(mean + (log_variance / 2).exp() * noise)[0]
    kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
    ((fake - clip).abs().sum() / FRAMES + LOSS.kl_weight * kl).backward()
    adam.step()
    adam.zero_grad()


@torch.no_grad()
def held_out_psnr(vae: Any, clips: Tensor) -> float:
    fake = vae.decoder(vae.encoder(clips)[0].chunk(2, 1)[0])[0]
    return round(psnr(clips, fake.clamp(-1, 1)).item(), 2)


def main(path: str) -> None:
    seen, unseen = read_clip(path).tensor_split([-FRAMES], 2)
    held_out = torch.cat([unseen[..., top : top + SIDE, :] for top in (0, HEIGHT - SIDE)])
    held_out = torch.cat(held_out.split(SIDE, 4))
    torch.manual_seed(0)
    ours = AutoencoderKLCogVideoX(block_out_channels=(16, 32, 32, 64), layers_per_block=1, norm_num_groups=4)
    plain = copy.deepcopy(ours)
    trainer = Trainer(
        ours, None, LOSS, TrainerSettings(), Ranks(torch.device("cpu")), LEARNING_RATE, decay=0.9999
    )
    adam = torch.optim.AdamW(plain.parameters(), LEARNING_RATE, weight_decay=0.05)
    rows = []
    for update, clip in zip(range(UPDATES + 1), random_crops(seen), strict=False):
        if update % EVERY == 0:
            metrics = {"surestep": held_out_psnr(ours, held_out), "plain": held_out_psnr(plain, held_out)}
            rows.append({"updates": update, **metrics})
            print(rows[-1], file=sys.stderr)
        trainer.update([Batch(clip, [update])], 2 * update)
        plain_update(plain, adam, clip, update)
    print(json.dumps({"clip": Path(path).name, "weights": ours.num_parameters(), "psnr": rows}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1])
