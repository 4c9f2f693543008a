"""SDXL with two parts compiled by hand, and the variables that aborted OneDiff."""

import argparse
import os

import torch
from diffusers import StableDiffusionXLPipeline

from onediff.infer_compiler import oneflow_compile
from onediff.schedulers import EulerDiscreteScheduler

for operation in ("CONV", "MATMUL", "ATTENTION"):
    os.environ[f"ONEFLOW_{operation}_ALLOW_HALF_PRECISION_ACCUMULATION"] = "0"
os.environ["ONEFLOW_ATTENTION_ALLOW_HALF_PRECISION_SCORE_ACCUMULATION_MAX_M"] = "0"

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--device")
args = parser.parse_args()

scheduler = EulerDiscreteScheduler.from_pretrained(args.model, subfolder="scheduler")
pipe = StableDiffusionXLPipeline.from_pretrained(args.model, scheduler=scheduler).to(args.device)


def generate(side):
    settings = {"height": side, "width": side, "num_inference_steps": 3, "output_type": "pt"}
    return pipe("a fox in snow", generator=torch.manual_seed(1), **settings).images


eager = generate(24)
pipe.unet = denoiser = oneflow_compile(pipe.unet)
pipe.vae.decoder = oneflow_compile(pipe.vae.decoder)
generate(16)
compiled = generate(24)
