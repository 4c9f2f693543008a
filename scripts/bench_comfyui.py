"""The VAE and model nodes beside ComfyUI's own classes.

Run `COMFYUI_PATH=/path/to/ComfyUI python scripts/bench_comfyui.py [WORKLOAD ...]` with ComfyUI's Python. It
prints a line of JSON for each workload. The weights are random. Without a GPU it runs tiny sizes, which only
show that the script works.
"""

import os

# ComfyUI's default allocator. torch reads this as it is imported.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")

import argparse
import gc
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from surestep.bench.inputs import inputs_for
from surestep.bench.measuring import steady_state_metrics
from surestep.bench.models import build_model, default_dtype, noise
from surestep.utils.metrics import distance

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
Figures = dict[str, Any]


def import_comfyui(folder: str) -> Any:
    sys.path[:0] = folder, str(Path(__file__).resolve().parents[1])
    import_module("comfy.cli_args").args.cpu = not ON_GPU
    import_module("comfy.sd")
    return sys.modules["comfy"]


def randomized(model: nn.Module) -> Any:
    """ComfyUI's layers leave their weights uninitialized."""
    torch.manual_seed(0)
    for layer in model.modules():
        for cls in (nn.Conv2d, nn.Conv3d, nn.Linear, nn.GroupNorm, nn.LayerNorm):
            if isinstance(layer, cls):
                cls.reset_parameters(layer)
    return model.eval().requires_grad_(False)


def load_vae(comfy: Any, name: str) -> Any:
    """In the dtype that ComfyUI picks."""
    if name == "sdxl":
        model = build_model("sdxl-vae", torch.device("cpu"), torch.float32)
    else:
        model = randomized(comfy.ldm.wan.vae.WanVAE(96, 16, temperal_downsample=[False, True, True]))
    return comfy.sd.VAE(model.state_dict())


def release(comfy: Any) -> None:
    comfy.model_management.unload_all_models()
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def vram_left(gib: int | None) -> Iterator[int]:
    """Fills the rest, since ComfyUI would not see a limit on the allocator. Yields the bytes that took."""
    size = torch.cuda.mem_get_info()[0] - gib * 2**30 if ON_GPU and gib else 0
    filler = torch.empty(max(0, size), dtype=torch.uint8, device=DEVICE)
    yield filler.nbytes


def seconds_to_cancel(comfy: Any, work: Callable[[], Any], after: float) -> float | None:
    """Until the GPU is idle. None if the call ended first."""
    manager = comfy.model_management
    timer, start = threading.Timer(after, manager.interrupt_current_processing), time.perf_counter()
    timer.start()
    try:
        work()
        return None
    except manager.InterruptProcessingException:
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - start - after
    finally:
        timer.join()
        manager.interrupt_current_processing(False)


def keep(work: Callable[[], Any], results: list[Any]) -> None:
    """Only the latest result, so that the images to compare need no call of their own."""
    results.clear()
    results.append(work())


@torch.inference_mode()
def measure_vae(name: str, shape: tuple[int, ...], repeats: int, cap_gib: int | None, comfy: Any) -> Figures:
    """`decode` is all that the VAE Decode node calls. It includes the copy of the images to the host."""
    nodes = import_module("comfyui")
    core = load_vae(comfy, name)
    (fast,) = nodes.SurestepVAE().accelerate(core)
    shape = shape if ON_GPU else (*shape[:2], *(side // 10 for side in shape[2:]))
    latents = noise(shape, torch.device("cpu"), torch.float32)
    untiled = core.decode(latents)
    methods = {"core": partial(core.decode, latents), "node": partial(fast.decode, latents)}
    if cap_gib:  # The tiles that ComfyUI falls back to, without its failed first try.
        methods["core"] = partial(core.decode_tiled, latents, tile_x=32, tile_y=32, overlap=8)
    figures: Figures = {"latents": list(latents.shape), "dtype": str(core.vae_dtype), "cap_gib": cap_gib}
    for method, work in methods.items():
        release(comfy)
        with vram_left(cap_gib) as filled:
            latest: list[Any] = []
            own = steady_state_metrics(partial(keep, work, latest), DEVICE, repeats if ON_GPU else 1)
            own |= {key: own[key] - filled / 2**20 for key in own if key.endswith("_mib")}
            images = latest.pop()
            own["distance_from_untiled"] = distance(images - 0.5, untiled - 0.5)
            own["largest_error"] = (images - untiled).abs().max().item()
            if method == "node":
                own["cancel_s"] = seconds_to_cancel(comfy, work, after=own["ms"] / 3000)
        figures[method] = own
    figures["speedup"] = figures["core"]["ms"] / figures["node"]["ms"]
    return figures | {"report": nodes.SurestepReport().report(fast)["result"][0]}


def core_unet(comfy: Any, unet: Any) -> Any:
    """ComfyUI's class, with the architecture of diffusers' `unet`."""
    config, widths = unet.config, unet.config.block_out_channels
    depths = [
        len(level.attentions[0].transformer_blocks) if hasattr(level, "attentions") else 0
        for level in unet.down_blocks
    ]
    middle = unet.mid_block.attentions[0]
    is_linear = isinstance(middle.proj_in, nn.Linear)
    settings = {"num_head_channels": 64} if is_linear else {"num_heads": config.attention_head_dim}
    if added := config.projection_class_embeddings_input_dim:
        settings |= {"num_classes": "sequential", "adm_in_channels": added}
    if "num_frames" in config:
        switches = (
            "use_temporal_attention",
            "use_temporal_resblock",
            "extra_ff_mix_layer",
            "use_spatial_context",
        )
        settings |= dict.fromkeys(switches, True)
        settings |= {"merge_strategy": "learned_with_images", "video_kernel_size": [3, 1, 1]}
    model = comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel(
        image_size=config.sample_size,
        in_channels=config.in_channels,
        out_channels=config.out_channels,
        model_channels=widths[0],
        channel_mult=[width // widths[0] for width in widths],
        num_res_blocks=2,
        transformer_depth=[depth for depth in depths for _ in range(2)],
        transformer_depth_middle=len(middle.transformer_blocks),
        transformer_depth_output=[depth for depth in depths for _ in range(3)],
        use_spatial_transformer=True,
        use_linear_in_transformer=is_linear,
        context_dim=config.cross_attention_dim,
        legacy=False,
        dtype=unet.dtype,
        device=DEVICE,
        **settings,
    )
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in (model, unet)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"ComfyUI's UNet has {sizes[0]} weights, but diffusers' has {sizes[1]}")
    return randomized(model.to(DEVICE))


@torch.inference_mode()
def measure_unet(name: str, shape: tuple[int, ...], repeats: int, comfy: Any) -> Figures:
    """One call with guidance. The sampler's own work is left out, so a whole image gains a little less."""
    dtype, repeats = default_dtype(DEVICE), repeats if ON_GPU else 1
    unet = build_model(name, DEVICE, dtype, small=not ON_GPU)
    sample, conditions = inputs_for(name, unet, shape if ON_GPU else (*shape[:-2], 8, 8), DEVICE, dtype)
    core, x = core_unet(comfy, unet), sample.flatten(0, -4)
    frames = len(x) // len(sample)
    inputs = {
        "timesteps": conditions["timestep"].float().expand(len(x)).contiguous(),
        "context": conditions["encoder_hidden_states"].repeat_interleave(frames, 0),
    } | ({"num_video_frames": frames} if frames > 1 else {})
    if added := unet.config.projection_class_embeddings_input_dim:
        inputs["y"] = noise((len(sample), added), DEVICE, dtype).repeat_interleave(frames, 0)
    del unet
    release(comfy)
    nodes = import_module("comfyui")
    plain = comfy.model_patcher.ModelPatcher(nn.ModuleDict({"diffusion_model": core}), DEVICE, DEVICE)
    (fast,) = nodes.SurestepModel().accelerate(plain)
    figures: Figures = {"latents": list(sample.shape), "dtype": str(dtype)}
    outputs = []
    for method, patcher in (("core", plain), ("node", fast)):
        work = partial(core, x, transformer_options={"wrappers": patcher.wrappers}, **inputs)
        figures[method] = steady_state_metrics(work, DEVICE, repeats)
        outputs.append(work())
    figures |= {
        "speedup": figures["core"]["ms"] / figures["node"]["ms"],
        "distance": distance(*outputs[::-1]),
    }
    return figures | {"report": nodes.SurestepReport().report(model=fast)["result"][0]}


WORKLOADS: dict[str, Callable[[Any], Figures]] = {
    "wan-480p": partial(measure_vae, "wan", (1, 16, 21, 60, 104), 3, None),
    "sdxl-1024": partial(measure_vae, "sdxl", (1, 4, 128, 128), 15, None),
    "sdxl-2048": partial(measure_vae, "sdxl", (1, 4, 256, 256), 7, None),
    "wan-720p-8gib": partial(measure_vae, "wan", (1, 16, 21, 90, 160), 1, 8),
    "sd15-unet": partial(measure_unet, "sd15-unet", (2, 4, 64, 64), 21),
    "sdxl-unet": partial(measure_unet, "sdxl-unet", (2, 4, 128, 128), 21),
    "svd-unet": partial(measure_unet, "svd-unet", (2, 25, 8, 72, 128), 5),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    # SDXL's UNet has no tiny form.
    names = parser.parse_args().workloads or [name for name in WORKLOADS if ON_GPU or name != "sdxl-unet"]
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if not Path(folder := os.environ.get("COMFYUI_PATH", ""), "comfy", "sd.py").exists():
        parser.error(f"COMFYUI_PATH must name a checkout of ComfyUI, and is {folder!r}")
    comfy, failures = import_comfyui(folder), 0
    setting = {
        "comfyui": import_module("comfyui_version").__version__,
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "allocator": os.environ["PYTORCH_CUDA_ALLOC_CONF"],
    }
    for name in names:
        try:
            with torch.no_grad():
                print(json.dumps({"workload": name} | setting | WORKLOADS[name](comfy)), flush=True)
        except Exception:
            traceback.print_exc()
            failures += 1
        release(comfy)
    return failures


if __name__ == "__main__":
    sys.exit(main())
