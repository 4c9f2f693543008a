"""A spatio-temporal UNet in a user's own loop, beside its eager self."""

import argparse

import torch
from diffusers import UNetSpatioTemporalConditionModel

from onediff.infer_compiler import oneflow_compile

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--device")
args = parser.parse_args()

unet = UNetSpatioTemporalConditionModel.from_pretrained(args.model, subfolder="unet").to(args.device)
denoiser = oneflow_compile(unet)
torch.manual_seed(0)
latents, context, ids = (torch.randn(size).to(args.device) for size in [(2, 3, 8, 8, 8), (2, 1, 32), (2, 3)])
with torch.no_grad():
    for timestep in (1.5, 1.0, 0.5):
        compiled = denoiser(latents, timestep, context, ids, return_dict=False)[0]
        eager = unet(latents, timestep, context, ids, return_dict=False)[0]
