"""A UNet timed by hand: a warm-up on garbage, and OneFlow's housekeeping around it."""

import argparse

import torch
from diffusers import UNet2DConditionModel

import oneflow as flow
from onediff.infer_compiler import oneflow_compile
from onediff.infer_compiler.backends.oneflow.utils.cost_util import cost_cnt
from onediff.optimization.quant_optimizer import quantize_model

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--device")
args = parser.parse_args()
print(f"OneFlow {flow.__version__} in {flow.__path__}")

unet = UNet2DConditionModel.from_pretrained(args.model, subfolder="unet").to(args.device)
denoiser = oneflow_compile(quantize_model(unet, inplace=True))
torch.manual_seed(0)
latents, context = (torch.randn(size).to(args.device) for size in [(1, 4, 8, 8), (1, 3, 32)])


@cost_cnt
def step(model, sample):
    return model(sample, 10, context, return_dict=False)[0]


with torch.no_grad():
    step(denoiser, torch.full_like(latents, torch.nan))  # The worst that `torch.empty` may hold.
    flow.cuda.empty_cache()
    flow.framework.session_context.TryCloseDefaultSession()
    flow.framework.session_context.NewDefaultSession(flow._oneflow_global_unique_env)
    compiled, eager = step(denoiser, latents), step(unet, latents)
