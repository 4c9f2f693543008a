"""Switching between two loaded LoRAs: by `surestep.lora`, and by PEFT's unfuse and fuse."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline
from torch import Tensor

from surestep import lora
from surestep.bench.extras import LORA_RANK, LORA_TARGETS
from surestep.bench.measuring import steady_state_metrics
from surestep.bench.models import build_model, default_dtype

_NAMES = ("first", "second")


class SwitchingBenchmark:
    def __init__(self, workload: str, device: str) -> None:
        self._is_small, self._device = workload.startswith("small"), torch.device(device)

    def measure(self, method: str) -> dict[str, Any]:
        device, small = self._device, self._is_small
        pipe = StableDiffusionXLPipeline(
            unet=build_model("sd15-unet" if small else "sdxl-unet", device, default_dtype(device), small),
            vae=build_model("sdxl-vae", device, default_dtype(device), small),
            scheduler=EulerDiscreteScheduler(),
            add_watermarker=False,
            **dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"]),
        )
        switch, names = (_surestep_switch if method == "surestep" else _peft_switch)(pipe), cycle(_NAMES)
        return steady_state_metrics(lambda: switch(next(names)), device, repeats=5)


def _surestep_switch(pipe: Any) -> Callable[[str], None]:
    for name in _NAMES:
        lora.load(pipe, _random_lora(pipe.unet), name, scale=None)
    return lambda name: lora.activate(pipe, name)


def _peft_switch(pipe: Any) -> Callable[[str], None]:
    for name, tensors in {name: _random_lora(pipe.unet) for name in _NAMES}.items():
        pipe.load_lora_weights(tensors, adapter_name=name)

    def switch(name: str) -> None:
        if pipe.num_fused_loras:
            pipe.unfuse_lora(components=["unet"])
        pipe.set_adapters(name)
        pipe.fuse_lora(components=["unet"], adapter_names=[name])

    return switch


def _random_lora(unet: Any) -> dict[str, Tensor]:
    return {
        f"unet.{name}.lora_{letter}.weight": (0.01 * torch.randn(shape)).to(unet.dtype)
        for name, layer in unet.named_modules()
        if name.endswith(tuple(LORA_TARGETS))
        for letter, shape in (("A", (LORA_RANK, layer.in_features)), ("B", (layer.out_features, LORA_RANK)))
    }
