"""CogVideoX's VAE. Each block is handed the last frames that its convolutions saw, and returns new ones."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.autoencoders import autoencoder_kl_cogvideox as source
from diffusers.models.downsampling import CogVideoXDownsample3D
from diffusers.models.upsampling import CogVideoXUpsample3D
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.vae import bands, clips
from surestep.blocks.vae.bands import Stage
from surestep.blocks.vae.clips import Prologue, as_clip, from_clip
from surestep.models.spec import causal_vae

Cache = dict[str, Any]


def _after(prologue: Prologue, earlier: Tensor | None) -> Tensor:
    """A convolution's input after the two frames before it. The first frame is repeated before itself."""
    padded = clips.with_room(prologue, 2)
    padded[:, :2] = padded[:, 2:3].clone() if earlier is None else earlier.permute(0, 2, 3, 4, 1)
    return padded


def _continued(call: Call, prologue: Prologue, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `_after`, with the frames to keep for the next chunk."""
    padded = _after(prologue, earlier)
    last = from_clip(padded[:, -2:])
    # The caller holds the old cache until the whole chunk is done, and all layers' caches take gigabytes.
    kept = earlier.copy_(last) if call.owns_caches and earlier is not None else last.clone()
    return padded, kept


def _convolve(padded: Tensor, weight: Tensor, *added: Tensor) -> ops.FeatureMap:
    """With the moments for the next norm."""
    return ops.conv_over_clip(padded, weight, *added, takes_moments=True)


def _normalised(
    call: Call,
    norm: Any,
    x: Tensor,
    moments: Tensor | None,
    latents: Tensor | None,
    bias: Tensor | None = None,
) -> Prologue:
    """`silu(norm(x + bias))`. The latents modulate it from their own small grid."""
    plain, frames = norm if latents is None else norm.norm_layer, x.shape[1]
    settings = *call.weight_and_bias(plain), plain.num_groups, plain.eps
    affine = ops.group_affine(ops.FeatureMap(x.flatten(0, 1), moments), *settings, bias, frames)
    gain, shift = (term[:, None, None, None] for term in affine)
    if latents is not None:
        grid = _stretched(latents, frames)
        factor, offset = (clips.pointwise(call, causal.conv, grid) for causal in (norm.conv_y, norm.conv_b))
        gain, shift = factor * gain, torch.addcmul(offset, factor, shift)
    return Prologue(x, lambda some, out: ops.modulate(x[some], gain[some], shift[some], out))


def _stretched(clip: Tensor, frames: int) -> Tensor:
    """Repeat each frame alike, but for the first of an odd number."""
    if clip.shape[1] == frames:
        return clip
    alone = frames % 2
    out = clip.new_empty((len(clip), frames, *clip.shape[2:]))
    out[:, :alone] = clip[:, :alone]
    out[:, alone:].unflatten(1, (clip.shape[1] - alone, -1)).copy_(clip[:, alone:, None])
    return out


def _resnet(
    call: Call,
    block: Any,
    inputs: Tensor,
    temb: Tensor | None = None,
    zq: Tensor | None = None,
    conv_cache: Cache | None = None,
) -> tuple[Tensor, Cache]:
    is_projected = _require_resnet(call, block, temb, zq is not None)
    if zq is not None and not _tiles(zq, inputs):
        raise NotUnderstoodError("was given latents that do not tile it")
    old, new = conv_cache or {}, {}
    x, latents = as_clip(inputs), None if zq is None else as_clip(zq)
    (weight, bias), second = map(call.weight_and_bias, (block.conv1.conv, block.conv2.conv))
    prologue = _normalised(call, block.norm1, x, call.recall("moments", inputs), latents)
    padded, new["conv1"] = _continued(call, prologue, old.get("conv1"))
    prologue = _normalised(call, block.norm2, *_convolve(padded, weight), latents, bias)
    del padded
    padded, new["conv2"] = _continued(call, prologue, old.get("conv2"))
    del prologue
    shortcut = clips.pointwise(call, block.conv_shortcut, x) if is_projected else x
    return call.hand_on(_convolve(padded, *second, shortcut)), new


def _upsample(call: Call, block: Any, inputs: Tensor) -> Tensor:
    """Frames are repeated after the convolution, which then sees each of them once."""
    clips.require_doubling(call, block.conv)
    clip, frames = clips.double(call, block.conv, as_clip(inputs)), inputs.shape[2]
    return clips.hand_on(call, _stretched(clip, 2 * frames - frames % 2) if block.compress_time else clip)


def _downsample(call: Call, block: Any, x: Tensor) -> Tensor:
    clip = as_clip(x)
    if block.compress_time:
        alone = clip.shape[1] % 2
        means = torch.lerp(clip[:, alone::2], clip[:, alone + 1 :: 2], 0.5)
        clip = torch.cat([clip[:, :1], means], 1) if alone else means
    return clips.hand_on(call, clips.halve(call, block.conv, clip))


def _half(
    call: Call, model: Any, sample: Tensor, temb: Tensor | None = None, conv_cache: Cache | None = None
) -> tuple[Tensor, Cache]:
    """The encoder or the decoder."""
    decodes, levels = isinstance(model, source.CogVideoXDecoder3D), _levels(call, model)
    old, new, clip = conv_cache or {}, {}, as_clip(sample)
    first, (weight, bias) = map(call.weight_and_bias, (model.conv_in.conv, model.conv_out.conv))
    padded, new["conv_in"] = _continued(call, clips.unchanged(clip), old.get("conv_in"))
    x = call.hand_on(_convolve(padded, *first))
    del padded
    latents = clips.hand_on(call, clip) if decodes else None
    for name, block in levels:
        x, new[name] = block(x, temb, latents, conv_cache=old.get(name))
    prologue = _normalised(
        call, model.norm_out, as_clip(x), call.recall("moments", x), clip if decodes else None
    )
    padded, new["conv_out"] = _continued(call, prologue, old.get("conv_out"))
    return clips.as_output(ops.conv_over_clip(padded, weight).values, bias), new


def _levels(call: Call, model: Any) -> list[tuple[str, Any]]:
    """In their order, each with the name of its cache. Also checks the layers around them."""
    decodes = isinstance(model, source.CogVideoXDecoder3D)
    clips.require_classes(call, (model.conv_act, nn.SiLU))
    _require_norm(call, model.norm_out, decodes)
    for conv in (model.conv_in, model.conv_out):
        _require_causal(call, conv, 3)
    way = "up" if decodes else "down"
    levels = [(f"{way}_block_{index}", block) for index, block in enumerate(getattr(model, f"{way}_blocks"))]
    levels.insert(0 if decodes else len(levels), ("mid_block", model.mid_block))
    return levels


def _half_in_bands(
    call: Call, model: Any, sample: Tensor, temb: Tensor | None = None, conv_cache: Cache | None = None
) -> tuple[Tensor, Cache]:
    """Beside the small caches, it holds only a resnet's input and its hidden clip."""
    decodes, levels = isinstance(model, source.CogVideoXDecoder3D), _levels(call, model)
    for _, level in levels:  # Before any cache is overwritten.
        _require_level(call, level, temb, decodes)
    new: Cache = {}
    old, clip = conv_cache or {}, as_clip(sample)
    banded = _Banded(call, len(clip), clip if decodes else None)
    x, new["conv_in"] = banded.conv(
        None, model.conv_in, ops.FeatureMap(clip.flatten(0, 1)), old.get("conv_in")
    )
    for name, level in levels:
        new[name] = {}
        for index, block in enumerate(level.resnets):
            key = f"resnet_{index}"
            earlier = old.get(name, {}).get(key, {})
            with call.source.acquire(block):
                hidden, first = banded.conv(block.norm1, block.conv1, x, earlier.get("conv1"))
                x, second = banded.conv(
                    block.norm2, block.conv2, hidden, earlier.get("conv2"), (block, x.values)
                )
            new[name][key] = {"conv1": first, "conv2": second}
            del hidden
        for block in _resamplers(level):
            with call.source.acquire(block):
                x = banded.resample(block, x)
    x, new["conv_out"] = banded.conv(model.norm_out, model.conv_out, x, old.get("conv_out"))
    return from_clip(banded.clip(x.values)).contiguous(), new


class _Banded(NamedTuple):
    """Layers in bands, on the frames of clips as images."""

    call: Call
    clip_count: int
    latents: Tensor | None

    def clip(self, images: Tensor) -> Tensor:
        return images.unflatten(0, (self.clip_count, -1))

    def conv(
        self, norm: Any, causal: Any, x: ops.FeatureMap, earlier: Tensor | None, resnet: Any = None
    ) -> tuple[ops.FeatureMap, Tensor]:
        """After the norm, if any. With a `resnet` and its input, it adds the shortcut and overwrites `x`."""
        call, latents, (weight, bias) = self.call, self.latents, self.call.weight_and_bias(causal.conv)
        side = 1 if latents is None else x.values.shape[1] // latents.shape[2]
        # Bands overlap, so the old cache has to last until all are done. A large one waits in host RAM.
        shape = (self.clip_count, 2, *x.values.shape[1:])
        device = "cpu" if math.prod(shape) > call.slice_elements else x.values.device
        kept = from_clip(x.values.new_empty(shape, device=device))

        def work(band: ops.FeatureMap, rows: slice) -> ops.FeatureMap:
            clip, added = self.clip(band.values), None
            cells = (
                None
                if latents is None
                else latents[:, :, rows.start // side : rows.stop // side].contiguous()
            )
            prologue = (
                clips.unchanged(clip) if norm is None else _normalised(call, norm, clip, band.moments, cells)
            )
            padded = _after(prologue, None if earlier is None else earlier[:, :, :, rows])
            kept[:, :, :, rows] = from_clip(padded[:, -2:])
            if resnet is not None:
                block, added = resnet[0], self.clip(resnet[1][:, rows].contiguous())
                if block.in_channels != block.out_channels:
                    added = clips.pointwise(call, block.conv_shortcut, added)
            return ops.FeatureMap(ops.conv_over_clip(padded, weight, bias, added).values.flatten(0, 1))

        out = bands.apply(Stage(work, len(weight), reach=side), x, call.slice_elements, resnet is not None)
        return out, earlier.copy_(kept) if call.owns_caches and earlier is not None else kept

    def resample(self, block: Any, x: ops.FeatureMap) -> ops.FeatureMap:
        grows = type(block) is CogVideoXUpsample3D

        def work(band: ops.FeatureMap, rows: slice) -> ops.FeatureMap:
            out = (_upsample if grows else _downsample)(self.call, block, from_clip(self.clip(band.values)))
            return ops.FeatureMap(as_clip(out).flatten(0, 1))

        reach, growth = (1, 2) if grows else (2, bands.HALF)
        return bands.apply(Stage(work, block.conv.out_channels, reach, growth), x, self.call.slice_elements)


def _resamplers(level: Any) -> Any:
    return getattr(level, "upsamplers", None) or getattr(level, "downsamplers", None) or ()


def _require_level(call: Call, level: Any, temb: Tensor | None, decodes: bool) -> None:
    """Bands bypass the blocks' own forwards, so none may need to fall back."""
    if call.failed_probe:
        raise NotUnderstoodError("cannot work in bands, since a block failed its probe")
    outer = source.CogVideoXUpBlock3D if decodes else source.CogVideoXDownBlock3D
    clips.require_classes(call, (level, (outer, source.CogVideoXMidBlock3D)))
    for block in level.resnets:
        clips.require_classes(call, (block, source.CogVideoXResnetBlock3D))
        _require_resnet(call, block, temb, decodes)
    for block in _resamplers(level):
        clips.require_classes(call, (block, CogVideoXUpsample3D if decodes else CogVideoXDownsample3D))
        (clips.require_doubling if decodes else clips.require_halving)(call, block.conv)


def _tiles(latents: Tensor, x: Tensor) -> bool:
    """Whether each latent stands for a whole number of frames, and for a square of pixels."""
    (few, high, wide), (frames, height, width) = latents.shape[2:], x.shape[2:]
    alone = frames % 2
    is_even = few == frames or (few > alone and frames > few and (frames - alone) % (few - alone) == 0)
    return is_even and (high * (height // high), wide * (height // high)) == (height, width)


def _require_resnet(call: Call, block: Any, temb: Tensor | None, is_spatial: bool) -> bool:
    """Returns whether its shortcut is a projection."""
    is_projected = block.in_channels != block.out_channels
    if temb is not None or (is_projected and block.use_conv_shortcut):
        raise NotUnderstoodError("has a time embedding or a wide shortcut")
    clips.require_classes(call, (block.nonlinearity, nn.SiLU), (block.dropout, nn.Dropout))
    for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
        _require_norm(call, norm, is_spatial)
        _require_causal(call, conv, 3)
    if is_projected:
        _require_conv(call, block.conv_shortcut, 1)
    return is_projected


def _require_norm(call: Call, norm: Any, is_spatial: bool) -> None:
    if is_spatial:
        clips.require_classes(call, (norm, source.CogVideoXSpatialNorm3D))
        _require_causal(call, norm.conv_y, 1)
        _require_causal(call, norm.conv_b, 1)
        norm = norm.norm_layer
    clips.require_classes(call, (norm, nn.GroupNorm))
    if norm.weight is None or norm.bias is None:
        raise NotUnderstoodError("has an unusual norm")


def _require_causal(call: Call, causal: Any, side: int) -> None:
    clips.require_classes(call, (causal, source.CogVideoXCausalConv3d))
    if causal.pad_mode == "replicate" or causal.time_kernel_size != side:
        raise NotUnderstoodError("pads by repeating its edges")
    _require_conv(call, causal.conv, side)


def _require_conv(call: Call, conv: Any, side: int) -> None:
    clips.require_classes(call, (conv, source.CogVideoXSafeConv3d))
    clips.require_geometry(conv, (side,) * 3, (0, side // 2, side // 2))


def _in_chunks(forward: Callable[..., Any], inputs: dict[str, Any]) -> list[Tensor]:
    first, cache = forward(*inputs["first"])
    return [first, forward(*inputs["second"], conv_cache=cache)[0]]


def _in_odd_and_even(forward: Callable[..., Tensor], inputs: dict[str, Any]) -> list[Tensor]:
    return [forward(x) for x in inputs["x"].split([3, 2], 2)]


def _resnet_example(block: Any) -> Example:
    depth = block.spatial_norm_dim
    settings = {
        "in_channels": block.in_channels,
        "out_channels": block.out_channels,
        "temb_channels": 0,
        "groups": (block.norm1 if depth is None else block.norm1.norm_layer).num_groups,
        "spatial_norm_dim": depth,
    }

    def chunk(frames: int, few: int) -> tuple[Any, ...]:
        return Noise((2, block.in_channels, frames, 4, 6)), None, depth and Noise((2, depth, few, 2, 3))

    return Example(settings, {"first": chunk(5, 3), "second": chunk(4, 2)}, _in_chunks)


def _resampler_example(block: Any) -> Example:
    channels = block.conv.in_channels
    settings = {"in_channels": channels, "out_channels": channels, "compress_time": block.compress_time}
    return Example(settings, {"x": Noise((2, channels, 5, 4, 6))}, _in_odd_and_even)


def _half_example(model: Any) -> Example:
    way = "Up" if isinstance(model, source.CogVideoXDecoder3D) else "Down"
    settings = {
        "in_channels": 16,
        "block_out_channels": (32,),
        f"{way.lower()}_block_types": (f"CogVideoX{way}Block3D",),
        "layers_per_block": 0,
        "norm_num_groups": 2,
    }
    inputs = {"first": (Noise((2, 16, 3, 4, 6)),), "second": (Noise((2, 16, 2, 4, 6)),)}
    return Example(settings, inputs, _in_chunks)


def _levels_example(model: Any) -> Example:
    example = _half_example(model)
    key = next(key for key in example.settings if key.endswith("block_types"))
    levels = {"block_out_channels": (16, 32), key: example.settings[key] * 2, "layers_per_block": 1}
    return example._replace(settings=example.settings | levels)


VAE = causal_vae(
    rewrites={
        source.CogVideoXResnetBlock3D: Rewrite(_resnet, _resnet_example),
        CogVideoXUpsample3D: Rewrite(_upsample, _resampler_example),
        CogVideoXDownsample3D: Rewrite(_downsample, _resampler_example),
        # OneDiff's handles are subclasses of a VAE's halves.
        **dict.fromkeys(
            (source.CogVideoXEncoder3D, source.CogVideoXDecoder3D),
            Rewrite(_half, _half_example, calls_blocks=True, serves_subclasses=True),
        ),
    },
    oom_rewrites=dict.fromkeys(("encoder", "decoder"), Rewrite(_half_in_bands, _levels_example)),
    fps=lambda config: 8,
)
