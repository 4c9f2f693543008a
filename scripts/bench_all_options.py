"""Time a whole image or video in eager PyTorch, with surestep, and with all of its lossy options on.

    python scripts/bench_all_options.py [flux qwen-image wan] > all-options.jsonl

Each runs from prompt embeddings to pixels. The weights are random, so this shows speed only. Without a GPU it
runs tiny sizes, which only show that the script works.
"""

import argparse
import gc
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch

import surestep
from surestep.bench.measuring import steady_state_metrics
from surestep.bench.models import build_model, default_dtype, noise, seeded_init
from surestep.bench.streaming import build_flux_vae
from surestep.utils.distributed import select_device

DEVICE = select_device()
IS_SMALL = DEVICE.type != "cuda"
DTYPE = default_dtype(DEVICE, "flux-transformer")
STEPS = 28
METHODS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "surestep": {},
    "all-options": {"quantize": "auto", "attention": "8bit", "step_cache": 3},
}
Job = tuple[Any, dict[str, Any]]
randn = partial(noise, device=DEVICE, dtype=DTYPE, rounded_to=DTYPE)
model = partial(build_model, device=DEVICE, dtype=DTYPE, small=IS_SMALL)
SQUARE = dict.fromkeys(("height", "width"), 64 if IS_SMALL else 1024)


def flux() -> Job:
    vae = build_flux_vae(DEVICE, DTYPE, IS_SMALL)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, model("flux-transformer"))
    return pipe, SQUARE | {"prompt_embeds": randn((1, 512, 4096)), "pooled_prompt_embeds": randn((1, 768))}


def qwen_image() -> Job:
    """With true CFG, as it is usually run."""
    with seeded_init(DTYPE, DEVICE):
        vae = diffusers.AutoencoderKLQwenImage(**{"base_dim": 8} if IS_SMALL else {})
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.QwenImagePipeline(scheduler, vae.eval(), None, None, model("qwen-image-transformer"))
    prompts = {}
    for prefix, tokens in (("", 128), ("negative_", 8)):
        prompts[f"{prefix}prompt_embeds"] = randn((1, tokens, 3584))
        prompts[f"{prefix}prompt_embeds_mask"] = torch.ones(1, tokens, dtype=torch.int64, device=DEVICE)
    return pipe, SQUARE | prompts


def wan() -> Job:
    """The 1.3B model with CFG, and its VAE in fp32."""
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=model("wan-vae", dtype=torch.float32),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=model("wan-transformer"),
    )
    size = zip(("num_frames", "height", "width"), (5, 32, 32) if IS_SMALL else (81, 480, 832), strict=True)
    prompt, negative = randn((2, 1, 512, 4096))
    return pipe, dict(size) | {"prompt_embeds": prompt, "negative_prompt_embeds": negative}


WORKLOADS: dict[str, Callable[[], Job]] = {"flux": flux, "qwen-image": qwen_image, "wan": wan}


def measure(build: Callable[[], Job]) -> dict[str, Any]:
    pipe, inputs = build()
    pipe.set_progress_bar_config(disable=True)
    figures = {}
    for method, options in METHODS.items():
        if options is not None:
            surestep.accelerate(pipe, strict=True, **options)
        # A short generation compiles the kernels and captures the graphs.
        steps = iter((9 if method == "all-options" else 3, STEPS))
        figures[method] = steady_state_metrics(
            lambda steps=steps: pipe(**inputs, num_inference_steps=next(steps)), DEVICE, repeats=1
        )
    return figures | {"report": str(surestep.report(pipe))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    setting = {"device": "cpu" if IS_SMALL else torch.cuda.get_device_name(), "steps": STEPS}
    for name in names:
        print(json.dumps({"workload": name} | setting | measure(WORKLOADS[name])), flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
