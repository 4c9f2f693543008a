"""Fine-tune the decoder of SD's VAE on a clip's frames, and measure its PSNR on later ones.

python scripts/finetune_image_vae.py CLIP.mp4 > benchmarks/image-vae-finetune.json
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np
import torch
from diffusers import AutoencoderKL
from torch import Tensor

from surestep.utils.metrics import psnr

MODEL = "stabilityai/sd-vae-ft-mse"
UPDATES, SIDE, WIDTH, HEIGHT = 100, 64, 320, 180
# Counted from the clip's end. A second of it is left out between the two.
TRAINED, HELD_OUT = slice(None, -41), slice(-16, None, 5)


def train(frames: list[np.ndarray], folder: Path) -> Path:
    """Returns the export."""
    (folder / "frames").mkdir()
    for number, frame in enumerate(frames):
        av.VideoFrame.from_ndarray(frame, "rgb24").to_image().save(folder / "frames" / f"{number:04}.png")
    loss, crop = "model.params.lossconfig.params", SIDE / HEIGHT  # so that a crop is not resized
    words = [
        *("--images", folder / "frames", "--model", MODEL, "--logdir", folder / "logs", f"--size={SIDE}"),
        *(f"--max_steps={2 * UPDATES}", "--precision=32", "--limit_val_batches=0"),
        *(
            "--enable_checkpointing=false",
            "model.params.train_decoder_only=true",
            "data.params.num_workers=0",
        ),
        *(f"{loss}.perceptual_weight=0", f"{loss}.disc_factor=0"),
        *(f"data.params.train.params.{end}_crop_f={crop}" for end in ("min", "max")),
    ]
    subprocess.run([sys.executable, "-m", "surestep", "train-vae", *words], check=True, stdout=sys.stderr)
    return next(folder.glob("logs/*/export"))


@torch.no_grad()
def measure(vaes: dict[str, Any], frames: list[Tensor]) -> dict[str, list[float]]:
    """Each frame's PSNR by diffusers' own code, from the latent of the original encoder."""
    latents = [vaes["before"].encode(frame).latent_dist.mode() for frame in frames]
    return {
        name: [
            round(psnr(frame, vae.decode(latent).sample.clamp(-1, 1)).item(), 3)
            for frame, latent in zip(frames, latents, strict=True)
        ]
        for name, vae in vaes.items()
    }


def main() -> None:
    with av.open(sys.argv[1]) as container:
        frames = [
            frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24", interpolation="AREA")
            for frame in container.decode(video=0)
        ]
    with TemporaryDirectory() as folder:
        sources = {"before": MODEL, "after": train(frames[TRAINED], Path(folder))}
        vaes = {name: AutoencoderKL.from_pretrained(source) for name, source in sources.items()}
        held_out = [torch.tensor(frame).permute(2, 0, 1) / 127.5 - 1 for frame in frames[HELD_OUT]]
        tiles = [
            frame.unfold(1, SIDE, SIDE).unfold(2, SIDE, SIDE).flatten(1, 2).transpose(0, 1)
            for frame in held_out
        ]
        results = {
            "tiles": measure(vaes, tiles),
            "whole frames": measure(vaes, [frame[None, :, : HEIGHT // 8 * 8] for frame in held_out]),
        }
    print(
        json.dumps(
            {"model": MODEL, "updates": UPDATES, "trained_frames": len(frames[TRAINED]), "psnr": results}
        )
    )


if __name__ == "__main__":
    main()
