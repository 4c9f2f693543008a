"""`AutoencoderKLCogVideoX`. Its norms span whatever its encoder or decoder is handed at once."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_cogvideox as source
from torch import Tensor

from surestep.blocks.call import NotUnderstoodError
from surestep.recompute.family import Family, as_clip, double_frames, from_clip, layer_of, through
from surestep.recompute.layer import Layer
from surestep.recompute.prologues import ClipNorm, PadEnds, Upsample, upcast
from surestep.recompute.stages import convolve, residual_block

Cache = dict[str, Any]


class _Pass:
    """One call of an encoder or decoder. It reads and writes caches as diffusers nests them."""

    def __init__(
        self, latent: Callable[[int], Tensor] | None, before: Cache | None, after: Cache | None
    ) -> None:
        self._latent, self._before, self._after = latent, before or {}, after

    def within(self, name: str) -> "_Pass":
        after = None if self._after is None else self._after.setdefault(name, {})
        return _Pass(self._latent, self._before.get(name), after)

    def convolve(self, x: Tensor, module: Any, name: str, norm: Any = None) -> Tensor:
        x, history = convolve(x, self._layer(module, name, norm, x.shape[1]))
        self._remember(name, history)
        return x

    def resnets(self, x: Tensor, block: Any) -> Tensor:
        for index, resnet in enumerate(block.resnets):
            x = self.within(f"resnet_{index}")._resnet(x, resnet)
        return x

    def _resnet(self, x: Tensor, resnet: Any) -> Tensor:
        first = self._layer(resnet, "conv1", resnet.norm1, x.shape[1])
        second = self._layer(resnet, "conv2", resnet.norm2, x.shape[1])
        shortcut = layer_of(resnet.conv_shortcut) if resnet.in_channels != resnet.out_channels else None
        x, first_history, second_history = residual_block(x, first, second, shortcut)
        self._remember("conv1", first_history)
        self._remember("conv2", second_history)
        return x

    def _remember(self, name: str, history: Tensor) -> None:
        if self._after is not None:
            self._after[name] = from_clip(history)

    def _layer(self, module: Any, name: str, norm: Any, frames: int) -> Layer:
        causal = getattr(module, name)
        if causal.pad_mode == "replicate":
            raise NotUnderstoodError("has pad_mode='replicate'")
        tensors = {} if self._before.get(name) is None else {"history": as_clip(self._before[name])}
        if norm is None:
            return layer_of(causal.conv, None, "first frame", **tensors)
        if self._latent is not None:
            tensors["latent"] = self._latent(frames)
            for role, conv in (("scale", norm.conv_y.conv), ("shift", norm.conv_b.conv)):
                tensors |= {f"{role}_weight": conv.weight.flatten(1), f"{role}_bias": conv.bias}
            norm = norm.norm_layer
        prologue = ClipNorm(norm.num_groups, norm.eps)
        return layer_of(causal.conv, prologue, "first frame", gamma=norm.weight, beta=norm.bias, **tensors)


def _stretch(latent: Tensor, many: int) -> Tensor:
    """A clip of `many` frames, by repeating. Of an odd number, the first stands alone."""
    frames, few = upcast(latent).unbind(2), latent.shape[2]
    if many > 1 and many % 2:
        nearest = [0, *(1 + at * (few - 1) // (many - 1) for at in range(many - 1))]
    else:
        nearest = [at * few // many for at in range(many)]
    return as_clip(torch.stack([frames[at] for at in nearest], 2))


def _halve_frames(clip: Tensor) -> Tensor:
    alone, paired = clip.split([clip.shape[1] % 2, clip.shape[1] // 2 * 2], 1)
    return torch.cat([alone, paired.unflatten(1, (clip.shape[1] // 2, 2)).mean(2)], 1)


def _encode(encoder: Any, sample: Tensor, before: Cache | None = None, after: Cache | None = None) -> Tensor:
    run = _Pass(None, before, after)
    x = run.convolve(as_clip(sample), encoder, "conv_in")
    for index, block in enumerate(encoder.down_blocks):
        x = run.within(f"down_block_{index}").resnets(x, block)
        for down in block.downsamplers or ():
            x, _ = convolve(_halve_frames(x) if down.compress_time else x, layer_of(down.conv, PadEnds()))
    x = run.within("mid_block").resnets(x, encoder.mid_block)
    return from_clip(run.convolve(x, encoder, "conv_out", encoder.norm_out)).contiguous()


def _decode(decoder: Any, sample: Tensor, before: Cache | None = None, after: Cache | None = None) -> Tensor:
    run = _Pass(cache(partial(_stretch, sample)), before, after)
    x = run.within("mid_block").resnets(run.convolve(as_clip(sample), decoder, "conv_in"), decoder.mid_block)
    for index, block in enumerate(decoder.up_blocks):
        x = run.within(f"up_block_{index}").resnets(x, block)
        for up in block.upsamplers or ():
            # The convolution sees one frame at a time, so frames are doubled after it, for half the work.
            x, _ = convolve(x, layer_of(up.conv, Upsample()))
            if up.compress_time:
                x = double_frames(x, but_the_first=x.shape[1] % 2 == 1)
    return from_clip(run.convolve(x, decoder, "conv_out", decoder.norm_out)).contiguous()


def _as_forward(half: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Cache]]:
    def forward(module: Any, sample: Tensor, temb: Any = None, conv_cache: Cache | None = None) -> Any:
        if temb is not None:
            raise NotUnderstoodError("was given a time embedding")
        after: Cache = {}
        return half(module, sample, conv_cache, after), after

    return forward


FAMILY = Family(
    encode=lambda vae, x: through(vae.quant_conv, _encode(vae.encoder, x)),
    decode=lambda vae, z: _decode(vae.decoder, through(vae.post_quant_conv, z)),
    methods={"encoder.forward": _as_forward(_encode), "decoder.forward": _as_forward(_decode)},
    classes=frozenset(
        {
            *(source.CogVideoXSafeConv3d, source.CogVideoXCausalConv3d, source.CogVideoXSpatialNorm3D),
            *(source.CogVideoXResnetBlock3D, source.CogVideoXDownsample3D, source.CogVideoXUpsample3D),
            *(source.CogVideoXDownBlock3D, source.CogVideoXMidBlock3D, source.CogVideoXUpBlock3D),
        }
    ),
    # An even number of latent frames decodes as if there were no lone first frame.
    frame_step=lambda vae: 2 * int(vae.config.temporal_compression_ratio),
    size_step=lambda vae: 2 ** (len(vae.config.block_out_channels) - 1),
    last_weight="decoder.conv_out.conv.weight",
    norm=ClipNorm,
    examples=(
        {
            "block_out_channels": (4, 8, 8, 8),
            "latent_channels": 4,
            "layers_per_block": 1,
            "norm_num_groups": 2,
        },
    ),
)
