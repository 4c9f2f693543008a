"""Short runs of the tiny transformer pipelines."""

import diffusers
import torch


def latents_of(pipe, steps=5, side=16, **settings):
    if isinstance(pipe, diffusers.WanPipeline | diffusers.CogVideoXPipeline):
        side, settings = 2 * side, {"num_frames": 5} | settings
    settings = {"output_type": "latent", "max_sequence_length": 8, "height": side, "width": side} | settings
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt="a cat", num_inference_steps=steps, generator=generator, **settings)[0]
