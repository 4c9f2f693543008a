"""An accelerated UNet whose weights are views of ComfyUI's.

So they take no more VRAM, and a LoRA or a hook that writes into ComfyUI's takes effect.
"""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

import surestep

from ..families.base import UnsupportedError
from ..watching import Watcher
from .architecture import counterpart_of
from .arguments import translate

_PROMPT_TOKENS, _FRAMES = 7, 3


class Runner:
    def __init__(self, core: Any) -> None:
        with torch.inference_mode(False):
            self.model, self._names = counterpart_of(core)
            # A parameter on the meta device cannot be given other data.
            for name in self._names:
                path, _, last = name.rpartition(".")
                self.model.get_submodule(path).register_parameter(last, nn.Parameter(torch.empty(0), False))
        self._weights = dict(self.model.named_parameters())
        self._is_video = isinstance(self.model, diffusers.UNetSpatioTemporalConditionModel)
        self._watcher = Watcher()
        self.borrow_weights(core)
        self._watcher.attach(surestep.accelerate(self.model))

    def borrow_weights(self, core: Any) -> None:
        """surestep never lays out a weight whose memory is shared, so they stay views."""
        theirs = dict(core.named_parameters())
        if theirs.keys() != set(self._names.values()):
            raise UnsupportedError("another node has added or removed layers")
        with torch.inference_mode(False):  # Views of ComfyUI's own would be inference tensors.
            for name, weight in self._weights.items():
                source = theirs[self._names[name]]
                view = torch.empty(0, dtype=source.dtype, device=source.device)
                weight.data = view.set_(
                    source.untyped_storage(), source.storage_offset(), source.shape, source.stride()
                )

    def return_weights(self) -> None:
        """So that unloading frees them. A graph stays valid for as long as ComfyUI leaves them in place."""
        with torch.inference_mode(False):
            for weight in self._weights.values():
                weight.data = weight.new_empty(0)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        named = translate(self._is_video, x, *args, **kwargs)
        skips = named.get("down_block_additional_residuals")
        if skips is not None and len(skips) != sum(len(level.resnets) for level in self.model.up_blocks):
            raise UnsupportedError("its ControlNet has another number of outputs")
        with self._watcher.watching(x.device, needs_bands=False):
            return self.model(**named, return_dict=False)[0].flatten(0, -4)

    def example(self, like: Tensor) -> dict[str, Any]:
        """A small call of ComfyUI's UNet: two images, or two clips, of an odd size."""
        config, frames = self.model.config, _FRAMES if self._is_video else 1
        generator, side = torch.Generator().manual_seed(0), 2 ** len(config.block_out_channels)

        def noise(count: int, *shape: int) -> Tensor:
            drawn = torch.randn((count, *shape), generator=generator, device="cpu")
            return drawn.repeat_interleave(2 * frames // count, 0).to(like)

        labels = config.projection_class_embeddings_input_dim
        return {
            "x": noise(2 * frames, config.in_channels, side, side + (0 if self._is_video else 1)),
            "timesteps": torch.tensor([0.5, 1.5] if self._is_video else [300.0, 700.0])
            .repeat_interleave(frames)
            .to(like.device),
            "context": noise(2, 1 if self._is_video else _PROMPT_TOKENS, config.cross_attention_dim),
            "y": noise(2, labels) if labels else None,
            "transformer_options": {},
        } | ({"num_video_frames": frames} if self._is_video else {})
