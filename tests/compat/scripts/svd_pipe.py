"""Image to video, with the VAE left out as people did to save memory."""

import argparse

import torch
from diffusers import StableVideoDiffusionPipeline
from PIL import Image

import oneflow as flow
from onediffx import compile_pipe, load_pipe, save_pipe

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--device")
args = parser.parse_args()

pipe = StableVideoDiffusionPipeline.from_pretrained(args.model).to(args.device)
image = Image.radial_gradient("L").convert("RGB").resize((16, 16))


def generate():
    settings = {"height": 16, "width": 16, "num_inference_steps": 3, "output_type": "pt"}
    return pipe(image, decode_chunk_size=2, generator=torch.manual_seed(1), **settings).frames[0]


eager = generate()
pipe = compile_pipe(pipe, ignores=["image_encoder", "vae"])
load_pipe(pipe, dir="cached_pipe")
with flow.autocast("cuda"):
    compiled = generate()
save_pipe(pipe, dir="cached_pipe")
flow._oneflow_internal.eager.Sync()
print(f"{flow._oneflow_internal.GetCUDAMemoryUsed()} MiB, {flow._oneflow_internal.GetCPUMemoryUsed()} MiB")
denoiser = pipe.unet
