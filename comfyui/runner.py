"""Run ComfyUI's own encode and decode methods around an accelerated copy of a VAE's model."""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from torch import Tensor

import surestep

from .families import UnsupportedError, family_of
from .loading import WholePatcher, unload
from .patches import is_core_code
from .watching import Watcher

_COPIED_AT_ONCE = 2**24


class Runner:
    def __init__(self, vae: Any) -> None:
        core = vae.first_stage_model
        with torch.inference_mode(False), torch.no_grad():
            self.model = family_of(core).copy_of(core, vae.vae_dtype)
        self._watcher = Watcher()
        self._watcher.attach(surestep.accelerate(self.model, graphs=False))
        self.patcher = WholePatcher(self.model, vae.device, vae.patcher.offload_device)
        if self.model.batch_is_clip:
            self.patcher.get_free_memory = vae.patcher.get_free_memory
        self._ran_out = False

    def run(self, vae: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's method still crops, splits the batch, loads the model, and tiles where asked to."""
        unload(vae.patcher)
        inner = copy.copy(vae)
        inner.patcher = self.patcher
        inner.memory_used_encode = partial(self._estimate, "encode", vae.memory_used_encode)
        # The estimate decides how many frames SVD's decoder sees together, which changes the result.
        if not self.model.batch_is_clip:
            inner.memory_used_decode = partial(self._estimate, "decode", vae.memory_used_decode)
        encode, decode = partial(self._call, "encode"), partial(self._call, "decode")
        inner.first_stage_model = model = SimpleNamespace(encode=encode, decode=decode)
        if method == "decode" and is_core_code(vae.process_output):
            model.decode = lambda z, **options: _to_pixels(decode(z, **options), vae)
            inner.process_output = lambda pixels: pixels
        return getattr(comfy.sd.VAE, method)(inner, *args, **kwargs)

    def report(self) -> str:
        lines = [f"The VAE of {self.model.title}:", str(surestep.report(self.model))]
        if self._ran_out:
            lines.append(
                "A call ran out of memory even in bands. ComfyUI then blends tiles, which is inexact"
            )
        return "\n".join(lines)

    def _estimate(self, half: str, cores: Callable[..., float], shape: Any, dtype: torch.dtype) -> float:
        """Never above ComfyUI's: bands cost less than loading another model again."""
        return min(self.model.memory_for(half, shape, dtype), cores(shape, dtype))

    def _call(self, half: str, x: Tensor, **options: Any) -> Tensor:
        if options:
            raise UnsupportedError(f"the call has options that surestep does not know: {', '.join(options)}")
        needed = len(x) * self.model.memory_for(half, x.shape, x.dtype)
        try:
            with self._watcher.watching(x.device, needed > comfy.model_management.get_free_memory(x.device)):
                return getattr(self.model, half)(x)
        except torch.OutOfMemoryError:
            self._ran_out = True
            raise
        finally:
            self.model.clear_cache()


def _to_pixels(decoded: Tensor, vae: Any) -> Tensor:
    """ComfyUI upcasts, scales and clamps on the CPU, in several passes. We do that before the copy."""
    # Zeros, since all cores then take the page faults, and not only the one that copies.
    pixels = torch.zeros(decoded.shape, dtype=torch.float32, device=vae.output_device)
    pieces = (whole.flatten().split(_COPIED_AT_ONCE) for whole in (pixels, decoded))
    for target, piece in zip(*pieces, strict=True):
        target.copy_(vae.process_output(piece.float()))
    return pixels
