"""Whole sampling runs, from embeddings to images. Text and image encoders are left out."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import (
    DDIMScheduler,
    EulerDiscreteScheduler,
    StableDiffusionXLPipeline,
    StableVideoDiffusionPipeline,
    UNet2DModel,
)
from torch import Tensor, nn

from surestep.bench.models import build_model, default_dtype, noise
from surestep.bench.workloads import Job
from surestep.utils.support import dtype_keyword

CIFAR_MODEL = "google/ddpm-cifar10-32"
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def build_pipeline(name: str, device: torch.device, dtype: torch.dtype) -> Job:
    if name == "sdxl-offload":
        job = _sdxl(device, dtype)
        job.target.enable_model_cpu_offload(device=device)
        return job
    return {"sdxl-pipeline": _sdxl, "svd-pipeline": _svd, "cifar-pipeline": _cifar}[name](device, dtype)


def _job(pipe: Any, sample: Callable[[str], Any]) -> Job:
    pipe.set_progress_bar_config(disable=True)
    return Job(pipe, lambda: sample("pil"), lambda: sample("pt"))


def _sdxl(device: torch.device, dtype: torch.dtype) -> Job:
    pipe = StableDiffusionXLPipeline(
        unet=build_model("sdxl-unet", device, dtype),
        vae=build_model("sdxl-vae", device, dtype),
        scheduler=EulerDiscreteScheduler(**_BETAS, timestep_spacing="leading"),
        add_watermarker=False,
        **dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"]),
    )
    text, pooled = noise((2, 77, 2048), device, dtype), noise((2, 1280), device, dtype)
    inputs = {
        "prompt_embeds": text[:1],
        "negative_prompt_embeds": text[1:],
        "pooled_prompt_embeds": pooled[:1],
        "negative_pooled_prompt_embeds": pooled[1:],
        "latents": noise((1, 4, 128, 128), device, dtype),
    }
    return _job(
        pipe, lambda output_type: pipe(**inputs, num_inference_steps=30, output_type=output_type).images
    )


class _FixedEmbedding(nn.Module):
    def __init__(self, embedding: Tensor) -> None:
        super().__init__()
        self.embedding = nn.Parameter(embedding, requires_grad=False)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def forward(self, image: Tensor) -> Any:
        return SimpleNamespace(image_embeds=self.embedding)


def _svd(device: torch.device, dtype: torch.dtype) -> Job:
    scheduler = EulerDiscreteScheduler(
        **_BETAS,
        prediction_type="v_prediction",
        use_karras_sigmas=True,
        sigma_min=0.002,
        sigma_max=700.0,
        timestep_spacing="leading",
        timestep_type="continuous",
    )
    pipe = StableVideoDiffusionPipeline(
        unet=build_model("svd-unet", device, dtype),
        vae=build_model("svd-vae", device, dtype),
        image_encoder=_FixedEmbedding(noise((1, 1024), device, dtype)),
        scheduler=scheduler,
        feature_extractor=lambda images, **_: SimpleNamespace(pixel_values=images),
    )
    image = noise((1, 3, 576, 1024), device, torch.float32).sigmoid()
    latents = noise((1, 25, 4, 72, 128), device, dtype)

    def sample(output_type: str) -> Any:
        settings = {"num_inference_steps": 25, "decode_chunk_size": 8, "output_type": output_type}
        return pipe(image, latents=latents, generator=torch.Generator().manual_seed(0), **settings).frames

    return _job(pipe, sample)


def _cifar(device: torch.device, dtype: torch.dtype) -> Job:
    """Trained weights. The loop is written out, since diffusers' pipeline takes no starting noise."""
    unet = UNet2DModel.from_pretrained(CIFAR_MODEL, **dtype_keyword(default_dtype(device)))
    nn.Module.to(unet, device, dtype)
    scheduler = DDIMScheduler.from_pretrained(CIFAR_MODEL)
    start = noise((64 if device.type == "cuda" else 4, 3, 32, 32), device, dtype)

    def sample() -> Tensor:
        scheduler.set_timesteps(50)
        images = start
        for timestep in scheduler.timesteps:
            predicted = unet(images, timestep.to(device), return_dict=False)[0]
            images = scheduler.step(predicted, timestep, images).prev_sample
        return images

    return Job(unet, sample, sample)
