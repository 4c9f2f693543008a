"""PSNR, SSIM and difference images of one run against another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops

from surestep.utils.metrics import ssim

# An image is a clip of one frame.
Clips = Sequence[Sequence[Image.Image]]
DIFFERENCE_GAIN = 4


class Score(NamedTuple):
    """Of one image or clip, computed on its 8-bit pixels."""

    squared_error: float
    ssim: float


def score(reference: Clips, result: Clips) -> list[Score]:
    scores = []
    for pair in zip(reference, result, strict=True):
        frames = [_score_frame(*frames) for frames in zip(*pair, strict=True)]
        scores.append(Score(*np.mean(frames, axis=0).tolist()))
    return scores


def psnr_of(scores: Sequence[Score]) -> float:
    """From the mean error: a mean of decibels would be infinite if one image were unchanged."""
    error = np.mean([each.squared_error for each in scores])
    return -10 * math.log10(error) if error else math.inf


def ssim_of(scores: Sequence[Score]) -> float:
    return float(np.mean([each.ssim for each in scores]))


def difference(reference: Clips, result: Clips) -> Clips:
    brighter = [min(DIFFERENCE_GAIN * level, 255) for level in range(256)] * 3
    return [
        [
            ImageChops.difference(a.convert("RGB"), b.convert("RGB")).point(brighter)
            for a, b in zip(*pair, strict=True)
        ]
        for pair in zip(reference, result, strict=True)
    ]


def _score_frame(*frames: Image.Image) -> Score:
    real, fake = (
        torch.from_numpy(np.array(frame.convert("RGB"))).permute(2, 0, 1)[None] / 255 for frame in frames
    )
    return Score((real - fake).square().mean().item(), ssim(2 * real - 1, 2 * fake - 1).item())
