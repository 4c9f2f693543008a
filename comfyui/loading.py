"""Our copy of the weights under ComfyUI's memory manager."""

from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

_EVERYTHING = 1e32


class WholePatcher(comfy.model_patcher.ModelPatcher):
    """Moves all weights or none, since diffusers' layers cannot fetch theirs from the host as ComfyUI's do.

    It does so outside inference mode: surestep cannot lay an inference tensor out for its kernels.
    """

    def partially_load(self, device_to: Any, extra_memory: float = 0, **options: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return super().partially_load(device_to, _EVERYTHING, **options)

    def partially_unload(self, *args: Any, **kwargs: Any) -> int:
        """The manager then unloads all of it."""
        return 0

    def unpatch_model(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return super().unpatch_model(*args, **kwargs)


def unload(patcher: Any) -> None:
    """Take this model off the GPU, whichever clone has loaded it, and leave all others there."""
    loaded = comfy.model_management.current_loaded_models
    others = [entry for entry in loaded if not patcher.is_clone(entry.model)]
    if len(others) < len(loaded):
        comfy.model_management.free_memory(_EVERYTHING, patcher.load_device, keep_loaded=others)
        if patcher.offload_device.type != "cpu":  # With --gpu-only, unloading moves nothing.
            patcher.unpatch_model(torch.device("cpu"))
