"""Models that do not fit under a cap on VRAM: with `vram=`, with diffusers' offloading, and with no cap."""

import gc
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline
from diffusers.hooks import apply_group_offloading
from torch import nn

import surestep
from surestep.bench.catalogue import STREAMING
from surestep.bench.measuring import cap_memory, seconds_of, steady_state_metrics
from surestep.bench.models import build_model, default_dtype, noise, seeded_init
from surestep.bench.text import build_encoder
from surestep.bench.workloads import Job, build_call
from surestep.runtime.placement import streamed_bytes
from surestep.utils.names import parts_of
from surestep.weights.transfer import to_host

_COPY_BYTES = 2**28
# A call takes seconds, so it is timed once.
_SLOW = ("flux-image", "wan-14b-transformer")


class StreamingBenchmark:
    def __init__(self, workload: str, device: str) -> None:
        self._settings, self._device = STREAMING[workload], torch.device(device)

    def measure(self, method: str) -> dict[str, Any]:
        (name, cap_gib, quantize), device = self._settings, self._device
        torch.set_grad_enabled(False)
        is_image, dtype = name.endswith("image"), default_dtype(device, "flux-transformer")
        job = (
            _flux_image(device, dtype, name.startswith("small"))
            if is_image
            else build_call(name, device, dtype)
        )
        parts = parts_of(job.target).values()
        is_capped = method != "resident" and device.type == "cuda"
        if is_capped and method == "surestep":
            for part in parts:
                part._apply(to_host)

        def set_up() -> None:
            # diffusers starts from the GPU, since it would keep a second copy of weights on the CPU.
            if method == "group-offload":
                _offload_by_diffusers(parts, device)
            if is_capped:
                gc.collect()
                torch.cuda.empty_cache()
                cap_memory(device, cap_gib)
            if method != "group-offload":
                vram = None if method == "resident" else cap_gib * 2**30
                surestep.accelerate(job.target, vram=vram, quantize=quantize, strict=True)
                job.run()

        outputs: list[Any] = []

        def run() -> None:
            outputs.clear()
            outputs.append(job.run())

        set_up_s = seconds_of(set_up, device)
        # Later calls bring in the blocks that stay, and then capture a graph.
        for _ in range(0 if name in _SLOW or method == "group-offload" else 2):
            run()
        metrics = steady_state_metrics(run, device, repeats=1 if name in _SLOW else 5)
        metrics["first_call_s"] = set_up_s + metrics["first_call_s"] * (method == "group-offload")
        metrics["checksum"] = _checksum(outputs[0])
        if method == "surestep" and device.type == "cuda":
            metrics |= {
                "streamed_gib": streamed_bytes(getattr(job.target, "transformer", job.target)) / 2**30,
                "copy_gib_per_s": _copy_rate(device),
                "report": str(surestep.report(job.target)),
            }
        return metrics


def _checksum(output: Any) -> int:
    """Of a tensor or a PIL image. Equal ones show that streaming has changed nothing."""
    first = output[0]
    return zlib.crc32((first.float().cpu().numpy() if isinstance(first, torch.Tensor) else first).tobytes())


def _offload_by_diffusers(parts: Iterable[nn.Module], device: torch.device) -> None:
    """In its fastest form: each block is copied from pinned memory while the one before it runs."""
    for part in parts:
        if hasattr(part, "decode"):
            part.to(device)
            continue
        is_gpu = device.type == "cuda"
        # It looks for blocks only among a model's children, where T5 has none.
        by_block: Any = {"offload_type": "block_level", "num_blocks_per_group": 1}
        settings = by_block if hasattr(part, "_repeated_blocks") else {"offload_type": "leaf_level"}
        apply_group_offloading(part, device, use_stream=is_gpu, record_stream=is_gpu, **settings)


def build_flux_vae(device: torch.device, dtype: torch.dtype, small: bool) -> Any:
    config = build_model("sdxl-vae", torch.device("meta"), dtype, small).config
    with seeded_init(dtype, device):
        return AutoencoderKL.from_config(config, latent_channels=16, shift_factor=0.1159).eval()


def _flux_image(device: torch.device, dtype: torch.dtype, small: bool) -> Job:
    """From T5's tokens to an image. CLIP's pooled embedding is given."""
    encoder = build_encoder("small-t5-text" if small else "t5-text", device, dtype)
    vae = build_flux_vae(device, dtype, small)
    pipe = FluxPipeline(
        transformer=build_model("flux-transformer", device, dtype, small),
        text_encoder_2=encoder.target,
        vae=vae,
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"]),
    )
    pipe.set_progress_bar_config(disable=True)
    side, steps = (64, 2) if small else (1024, 28)
    inputs = {
        "pooled_prompt_embeds": noise((1, 768), device, dtype),
        "latents": noise((1, (side // 16) ** 2, 64), device, dtype),
        "height": side,
        "width": side,
        "num_inference_steps": steps,
    }

    def sample(output_type: str) -> Any:
        return pipe(prompt_embeds=encoder.run(), output_type=output_type, **inputs).images

    return Job(pipe, lambda: sample("pil"), lambda: sample("pt"))


def _copy_rate(device: torch.device) -> float:
    """From pinned memory to the GPU."""
    torch.cuda.set_per_process_memory_fraction(1.0)
    host = torch.empty(_COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    target = host.to(device)
    return _COPY_BYTES / 2**30 / min(seconds_of(lambda: target.copy_(host), device) for _ in range(5))
