"""Shard the chunks of frames that Stable Video Diffusion decodes one after another."""

from functools import partial
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor


def can_shard(pipe: Any) -> bool:
    return isinstance(pipe, diffusers.StableVideoDiffusionPipeline)


def shard(pipe: Any) -> None:
    pipe.decode_latents = partial(_decode, pipe)


def _decode(pipe: Any, latents: Tensor, num_frames: int, decode_chunk_size: int) -> Tensor:
    """In the pipeline's own chunks, since the decoder mixes the frames of a chunk."""
    chunks = latents.flatten(0, 1).split(decode_chunk_size)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    size = [side * pipe.vae_scale_factor for side in latents.shape[-2:]]
    video = latents.new_empty(
        len(latents) * num_frames, pipe.vae.config.out_channels, *size, dtype=torch.float32
    )
    outputs = video.split(decode_chunk_size)
    for chunk, output in list(zip(chunks, outputs, strict=True))[rank::world_size]:
        output.copy_(type(pipe).decode_latents(pipe, chunk[None], len(chunk), len(chunk))[0].transpose(0, 1))
    for index, output in enumerate(outputs):
        dist.broadcast(output, index % world_size)
    return video.unflatten(0, (-1, num_frames)).transpose(1, 2)
