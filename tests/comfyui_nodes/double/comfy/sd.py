"""A stand-in for ComfyUI's wrapper of a VAE. Its images have their channels last, and lie from 0 to 1."""

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher


class VAE:
    def __init__(self, model, device, dtype):
        self.first_stage_model, self.device, self.vae_dtype = model.to(dtype), device, dtype
        self.output_device = torch.device("cpu")
        self.patcher = ModelPatcher(model, device, self.output_device)
        self.latent_channels, self._in_time, self._in_space = model.latent_format
        self.latent_dim = 3 if self._in_time else 2
        self.memory_used_encode = self.memory_used_decode = lambda shape, dtype: 2**30
        self.process_output = lambda decoded: (decoded / 2 + 0.5).clamp(0, 1)

    def spacial_compression_decode(self):
        return self._in_space

    def temporal_compression_decode(self):
        return self._in_time

    def get_sd(self):
        return self.first_stage_model.state_dict()

    def encode(self, images):
        height, width = (side - side % self._in_space for side in images.shape[1:3])
        x = 2 * images[:, :height, :width].permute(0, 3, 1, 2) - 1
        x = x.transpose(0, 1)[None] if self._in_time else x
        return self._in_batches(self.first_stage_model.encode, x, self.memory_used_encode)

    def decode(self, latents, vae_options=None):
        def decode(z):
            return self.first_stage_model.decode(z, **vae_options or {})

        try:
            decoded = self._in_batches(decode, latents, self.memory_used_decode)
        except torch.OutOfMemoryError:
            return VAE.decode_tiled(self, latents)
        return self.process_output(decoded).movedim(1, -1)

    def encode_tiled(self, images, **sizes):
        return torch.cat([VAE.encode(self, half) for half in images.chunk(2, 2)], -1)

    def decode_tiled(self, latents, **sizes):
        """Blends the results of two ways to cut the latents, before it clamps."""
        blend = 0
        for axis in (-2, -1):
            halves, decode = latents.chunk(2, axis), self.first_stage_model.decode
            blend += (
                torch.cat([self._in_batches(decode, z, self.memory_used_decode) for z in halves], axis) / 2
            )
        return self.process_output(blend).movedim(1, -1)

    def _in_batches(self, work, x, estimate):
        needed = estimate(x.shape, self.vae_dtype)
        model_management.load_models_gpu([self.patcher], memory_required=needed)
        size = max(1, int(self.patcher.get_free_memory(self.device) / needed))
        results = [work(batch.to(self.device, self.vae_dtype)) for batch in x.split(size)]
        return torch.cat(results).to(self.output_device, torch.float32)
