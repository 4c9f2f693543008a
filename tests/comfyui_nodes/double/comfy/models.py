"""Tiny models that compute with plain diffusers, but have the original checkpoints' names and conventions.

Their weights also load into the real ComfyUI, which is what shows these names and conventions to be right.
"""

import re
from typing import ClassVar

import diffusers
import torch
import torch.nn.functional as F
from seeding import noise, seeded, vary_gammas
from torch import nn

LDM_NAMES = [
    (r"up_blocks\.(\d)", lambda match: f"up.{3 - int(match[1])}"),
    (r"down_blocks", "down"),
    (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"resnets", "block"),
    (r"samplers\.0", "sample"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
    (r"group_norm|conv_norm(?=_out)", "norm"),
]
LDM_SETTINGS = {
    "block_out_channels": (32, 32, 64, 64),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "layers_per_block": 2,
}


class Pointwise(nn.Conv2d):
    """A linear layer with a convolution's weight."""

    def forward(self, tokens):
        return F.linear(tokens, self.weight.flatten(1), self.bias)


class Model(nn.Module):
    """Its layers are those of `plain`, so a change to one takes effect."""

    # The channels of the latents, and how many frames and rows each stands for.
    latent_format: tuple
    names: ClassVar = []

    def __init__(self):
        super().__init__()
        plain = vary_gammas(seeded(self.build)).requires_grad_(False)
        self._hidden = (plain,)
        for name, tensor in plain.state_dict(keep_vars=True).items():
            layer = plain.get_submodule(name.rpartition(".")[0])
            for pattern, replacement in self.names:
                name = re.sub(pattern, replacement, name)
            *path, last = name.split(".")
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.BatchNorm2d):
                self._container(path[:-1]).add_module(path[-1], layer)
            else:
                self._container(path).register_parameter(last, tensor)

    @property
    def plain(self):
        return self._hidden[0]

    def encode(self, x):
        return self.plain.encode(x).latent_dist.mode()

    def decode(self, z):
        return self.plain.decode(z).sample

    def _container(self, path):
        module = self
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        return module


class Sd(Model):
    latent_format, names = (4, None, 8), LDM_NAMES

    def build(self):
        vae = self.build_vae()
        for half in (vae.encoder, vae.decoder):
            attention = half.mid_block.attentions[0]
            attention.to_q, attention.to_k, attention.to_v, attention.to_out[0] = (
                Pointwise(64, 64, 1) for _ in range(4)
            )
        return vae

    def build_vae(self, **settings):
        return diffusers.AutoencoderKL(**LDM_SETTINGS, up_block_types=("UpDecoderBlock2D",) * 4, **settings)


class Flux1(Sd):
    latent_format = 16, None, 8

    def build_vae(self):
        return super().build_vae(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)


class Flux2(Sd):
    latent_format = 128, None, 16

    def build_vae(self):
        vae = super().build_vae(latent_channels=32)
        vae.bn = nn.BatchNorm2d(128, eps=1e-4, affine=False)
        vae.bn.running_mean, vae.bn.running_var = noise(128), noise(128, seed=1).exp()
        return vae

    def encode(self, x):
        patches = super().encode(x).unfold(2, 2, 2).unfold(3, 2, 2)
        return self.bn(patches.permute(0, 1, 4, 5, 2, 3).flatten(1, 3))

    def decode(self, z):
        z = z.movedim(1, 3) * (self.bn.running_var + self.bn.eps).sqrt() + self.bn.running_mean
        return super().decode(z.unflatten(3, (-1, 2, 2)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3))


class Svd(Sd):
    names: ClassVar = [
        *LDM_NAMES,
        (r"spatial_res_block\.|time_mixer\.", ""),
        (r"temporal_res_block\.(\w+)1", r"time_stack.in_layers.\1"),
        (r"temporal_res_block\.(\w+)2", r"time_stack.out_layers.\1"),
        (r"layers\.norm", "layers.0"),
        (r"in_layers\.conv", "in_layers.2"),
        (r"out_layers\.conv", "out_layers.3"),
        (r"time_conv_out", "conv_out.time_mix_conv"),
    ]

    def build_vae(self):
        vae = diffusers.AutoencoderKLTemporalDecoder(**LDM_SETTINGS)
        vae.quant_conv = nn.Identity()
        return vae

    def decode(self, z):
        return self.plain.decode(z, num_frames=len(z)).sample


WAN_PLACES = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
WAN_NAMES = [
    (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"(norm|conv)([12])", lambda match: f"residual.{WAN_PLACES[match[0]]}"),
    (r"conv_shortcut", "shortcut"),
    (r"conv_in|^quant_conv", "conv1"),
    (r"post_quant_conv", "conv2"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
]


class Wan21(Model):
    latent_format = 16, 4, 8
    names: ClassVar = [
        *WAN_NAMES,
        (r"down_blocks", "downsamples"),
        (r"upsamplers\.0", "resnets.3"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}"),
    ]

    def build(self):
        return diffusers.AutoencoderKLWan(base_dim=8)

    def decode(self, z):
        """Without diffusers' clamp."""
        places, frames = [None] * 64, enumerate(self.plain.post_quant_conv(z).split(1, 2))
        return torch.cat([self.plain.decoder(x, places, [0], not index) for index, x in frames], 2)


class Wan22(Wan21):
    latent_format = 48, 4, 16
    names: ClassVar = [
        *WAN_NAMES,
        (r"downsampler", "resnets.2"),
        (r"upsampler", "resnets.3"),
        (r"(up|down)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
    ]

    def build(self):
        patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12}
        return diffusers.AutoencoderKLWan(8, decoder_base_dim=16, z_dim=48, is_residual=True, **patches)

    def decode(self, z):
        return diffusers.models.autoencoders.autoencoder_kl_wan.unpatchify(super().decode(z), 2)


class Ltx2(Model):
    latent_format, is_noisy = (128, 8, 32), False
    names: ClassVar = [
        (r"down_blocks\.(\d)(\.downsamplers\.0)?", lambda m: f"down_blocks.{2 * int(m[1]) + bool(m[2])}"),
        (r"up_blocks\.(\d)(\.upsamplers\.0)?", lambda m: f"up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}"),
        (r"encoder\.mid_block", "encoder.down_blocks.8"),
        (r"decoder\.mid_block", "decoder.up_blocks.0"),
        (r"resnets", "res_blocks"),
        (r"decoder\.(?=time_embedder|scale_shift)", "decoder.last_"),
        (r"latents_(mean|std)", r"per_channel_statistics.\1-of-means"),
    ]

    def __init__(self):
        super().__init__()
        self.decoder.causal = False

    def build(self):
        vae = diffusers.AutoencoderKLLTX2Video(
            block_out_channels=(128,) * 4,
            layers_per_block=(1, 2, 1, 1, 1),
            decoder_block_out_channels=(128, 128, 256),
            decoder_layers_per_block=(2, 1, 1, 1),
            upsample_factor=(1, 1, 2),
            decoder_causal=False,
            timestep_conditioning=self.is_noisy,
        )
        del vae.latents_mean, vae.latents_std
        vae.latents_mean, vae.latents_std = nn.Parameter(noise(128)), nn.Parameter(torch.full((128,), 2.0))
        return vae

    def encode(self, x):
        if x.shape[2] % 8 != 1:
            raise ValueError("Invalid number of frames")
        return ((super().encode(x).movedim(1, 4) - self.plain.latents_mean) / self.plain.latents_std).movedim(
            4, 1
        )

    def decode(self, z):
        z = 0.975 * z + 0.025 * torch.randn_like(z) if self.is_noisy else z
        z = (z.movedim(1, 4) * self.plain.latents_std + self.plain.latents_mean).movedim(4, 1)
        return self.plain.decode(z, z.new_full((len(z),), 0.05)).sample


class NoisyLtx2(Ltx2):
    is_noisy = True


class HunyuanVideo15(Model):
    latent_format, names = (32, 4, 16), [(r"up_blocks", "up"), *LDM_NAMES]

    def __init__(self):
        super().__init__()
        for half in (self.encoder, self.decoder):
            half.mid.block_1.temb_proj, half.mid.block_2.temb_proj = (nn.Linear(512, 64) for _ in range(2))

    def build(self):
        vae = diffusers.AutoencoderKLHunyuanVideo15(
            block_out_channels=(8, 16, 32, 64, 64), layers_per_block=1
        )
        for half in (vae.encoder, vae.decoder):
            half.mid_block.attentions[0].prepare_causal_attention_mask = lambda *args, **kwargs: None
        return vae

    def encode(self, x):
        return super().encode(x[:, :, : x.shape[2] - (x.shape[2] - 1) % 4])
