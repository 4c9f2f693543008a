"""What FP8 convolutions cost a trained UNet's images, with and without its outermost level.

python scripts/fp8_sensitivity.py

`fp8=True` leaves CIFAR's UNet alone, so this chooses its layers. It runs the PyTorch forms on a CPU.
"""

import copy
import re
from typing import Any
from unittest.mock import patch

import torch
from diffusers import DDIMPipeline

import surestep
from surestep.bench.pipelines import CIFAR_MODEL
from surestep.compare.scores import psnr_of, score, ssim_of
from surestep.runtime import quantizing

IMAGES, STEPS = 64, 50
LEVELS = {"Inner": r"down_blocks\.[123]|mid_block|up_blocks\.[012]", "All": r".*"}


def draw(pipe: Any) -> list[list[Any]]:
    generator = torch.Generator().manual_seed(0)
    return [[image] for image in pipe(IMAGES, generator, num_inference_steps=STEPS).images]


def main() -> None:
    plain = DDIMPipeline.from_pretrained(CIFAR_MODEL)
    plain.set_progress_bar_config(disable=True)
    reference = draw(plain)
    for name, levels in LEVELS.items():
        pipe, pattern = copy.deepcopy(plain), re.compile(rf"({levels})\.resnets\.\d\.conv[12]")
        layers = [layer for path, layer in pipe.unet.named_modules() if pattern.fullmatch(path)]
        with (
            patch.object(quantizing, "chosen_layers", return_value=layers),
            patch.object(quantizing, "has_fp8_matmuls", return_value=True),
        ):
            scores = score(reference, draw(surestep.accelerate(pipe, fp8=True, strict=True)))
        worst = min(psnr_of([one]) for one in scores)
        print(f"| {name} | {psnr_of(scores):.1f} | {worst:.1f} | {ssim_of(scores):.4f} |", flush=True)


if __name__ == "__main__":
    main()
