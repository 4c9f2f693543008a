"""`AutoencoderKLOmnigen`: one causal pass over the clip, or with `slice_compression_vae`, separate chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.recompute.family import Family, as_clip, clip_normed, double_frames, from_clip, layer_of
from surestep.recompute.layer import Layer, _Slice
from surestep.recompute.offload import make_room
from surestep.recompute.prologues import FrameNorm, PadEnds, Prologue, Tensors, Upsample
from surestep.recompute.stages import convolve, residual_block


@dataclass(frozen=True)
class _CenteredLayer(Layer):
    """It reads one frame of zeros before the clip and one after, instead of two frames before."""

    @property
    def _lead_frames(self) -> int:
        return 1

    def _count_outputs(self, x: Tensor) -> int:
        return (x.shape[1] - 1) // self.stride[0] + 1

    def _window(self, frames: Tensor, part: _Slice, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        beyond = part.inputs.stop - part.inputs.start - frames.shape[1]
        return F.pad(frames.to(dtype), (0, 0, 0, 0, 0, 0, part.missing, beyond)).contiguous()


class _Pass:
    def __init__(self, vae: Any) -> None:
        self._vae, self._config = vae, vae.config

    def encode(self, sample: Tensor) -> Tensor:
        x = as_clip(sample)
        chunks = [x]
        if self._config.slice_compression_vae:
            chunks = [chunk for run in _runs(x) for chunk in run.split(self._config.mini_batch_encoder, 1)]
        return self._vae.quant_conv(_join([self._encode_chunk(chunk) for chunk in chunks]))

    def decode(self, z: Tensor) -> Tensor:
        x, decoder = as_clip(self._vae.post_quant_conv(z)), self._vae.decoder
        if not self._config.slice_compression_vae:
            return _join([self._enlarge(self._middle(self._convolve(x, decoder.conv_in), decoder), True)])
        size, chunks = self._config.mini_batch_decoder, []
        for run in _runs(x):
            for start in range(0, run.shape[1], size):
                # As far as the middle block, a chunk is computed together with the two next to it.
                before = min(start, size)
                wide = self._convolve(run[:, start - before : start + 2 * size], decoder.conv_in)
                chunk = self._middle(wide, decoder)[:, before : before + size].contiguous()
                chunks.append(self._enlarge(chunk, has_lone_frame=run.shape[1] == 1))
        return _join(chunks)

    def _encode_chunk(self, x: Tensor) -> Tensor:
        encoder = self._vae.encoder
        x = self._convolve(x, encoder.conv_in)
        for block in encoder.down_blocks:
            x = self._resnets(x, block.convs)
            if "downsampler" in block:
                x = self._convolve(x, block.downsampler.conv, PadEnds())
        return self._finish(self._middle(x, encoder), encoder)

    def _enlarge(self, x: Tensor, has_lone_frame: bool) -> Tensor:
        """A lone first frame is never doubled."""
        for level, block in enumerate(self._vae.decoder.up_blocks):
            x = self._resnets(x, block.convs)
            if "upsampler" in block:
                x = self._convolve(x, block.upsampler.conv, Upsample())
                if self._vae.doubles_frames[level]:
                    double = double_frames if self._config.spatial_group_norm else _interpolate_frames
                    x = double(x, has_lone_frame)
        return self._finish(x, self._vae.decoder)

    def _middle(self, x: Tensor, half: Any) -> Tensor:
        block = half.mid_block
        x = self._resnets(x, block.convs[:1])
        for index, resnet in enumerate(block.convs[1:]):
            if "attentions" in block:
                x = self._attend(x, block.attentions[index])
            x = self._resnets(x, [resnet])
        return x

    def _attend(self, x: Tensor, attention: Any) -> Tensor:
        is_per_frame = self._config.mid_block_attention_type == "spatial"
        tokens = x.flatten(0, 1).flatten(1, 2) if is_per_frame else x.flatten(1, 3)
        normed = attention.group_norm(tokens.mT).mT
        query, key, value = (
            attention[name](normed)
            .unflatten(2, (self._config.mid_block_num_attention_heads, -1))
            .transpose(1, 2)
            for name in ("to_q", "to_k", "to_v")
        )
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x + attention.to_out(mixed).view(x.shape)

    def _resnets(self, x: Tensor, resnets: Any) -> Tensor:
        for resnet in resnets:
            first, second = self._normed(resnet.conv1, resnet.norm1), self._normed(resnet.conv2, resnet.norm2)
            x = residual_block(x, first, second, layer_of(resnet.shortcut) if "shortcut" in resnet else None)[
                0
            ]
        return x

    def _finish(self, x: Tensor, half: Any) -> Tensor:
        return convolve(x, self._normed(half.conv_out, half.conv_norm_out))[0]

    def _convolve(self, x: Tensor, conv: Any, prologue: Prologue | None = None) -> Tensor:
        return convolve(x, self._layer(conv, prologue))[0]

    def _normed(self, conv: Any, norm: Any) -> Layer:
        layer = clip_normed(self._layer(conv), norm)
        is_per_frame = self._config.spatial_group_norm
        return replace(layer, prologue=FrameNorm(norm.num_groups, norm.eps)) if is_per_frame else layer

    def _layer(self, conv: Any, prologue: Prologue | None = None) -> Layer:
        layer = layer_of(conv, prologue, "first frame")
        return _CenteredLayer(**vars(layer)) if self._config.slice_compression_vae else layer


def _runs(clip: Tensor) -> Iterator[Tensor]:
    """Of an odd number of frames, the first stands alone."""
    alone = clip.shape[1] % 2
    return (run for run in (clip[:, :alone], clip[:, alone:]) if run.shape[1])


def _join(chunks: list[Tensor]) -> Tensor:
    return from_clip(torch.cat(chunks, 1)).contiguous()


def _interpolate_frames(clip: Tensor, but_the_first: bool) -> Tensor:
    """Linearly, to twice as many. Unlike `F.interpolate` it keeps the dtype, and saves no activation."""
    make_room(4 * clip.nbytes)
    frames = clip.unbind(1)
    doubled, rest = list(frames[:but_the_first]), frames[but_the_first:]
    for at, frame in enumerate(rest):
        neighbors = rest[max(at - 1, 0)], rest[min(at + 1, len(rest) - 1)]
        doubled += [torch.lerp(frame, neighbor, 0.25) for neighbor in neighbors]
    return torch.stack(doubled, 1)


FAMILY = Family(
    encode=lambda vae, sample: _Pass(vae).encode(sample),
    decode=lambda vae, z: _Pass(vae).decode(z),
    methods={},
    classes=frozenset(),
    # In chunks, an even number of latent frames decodes as if there were no lone first frame.
    frame_step=lambda vae: vae.temporal_ratio * (2 if vae.config.slice_compression_vae else 1),
    size_step=lambda vae: 2 ** (len(vae.config.block_out_channels) - 1),
    last_weight="decoder.conv_out.weight",
    norm=FrameNorm,
    examples=(),
)
