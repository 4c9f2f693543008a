"""The VAEs of Wan 2.1, Wan 2.2 and Qwen-Image, which differ in their classes' names.

Each convolution over frames has a place in `feat_cache`, and `feat_idx` counts through those.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_qwenimage, autoencoder_kl_wan
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.vae import bands, chains, clips, patches, rings
from surestep.blocks.vae.chains import Link
from surestep.blocks.vae.clips import Prologue, as_clip, from_clip
from surestep.models.spec import causal_vae


def _classes(name: str) -> tuple[type, ...]:
    return getattr(autoencoder_kl_wan, f"Wan{name}"), getattr(autoencoder_kl_qwenimage, f"QwenImage{name}")


_CONVOLUTIONS, _NORMS, _UPSAMPLERS = map(_classes, ("CausalConv3d", "RMS_norm", "Upsample"))
_CUBE, _POINT, _LINE = (3, 3, 3), (1, 1, 1), (3, 1, 1)
# What an upsampler leaves in its place after the first frame, which it does not double.
_FIRST_PASSED = "Rep"


class _Cache(NamedTuple):
    places: Any
    cursor: Any
    is_first: bool = False

    def peek(self) -> Any:
        return None if self.places is None else self.places[self.cursor[0]]

    def keep(self, value: Any) -> None:
        if self.places is not None:
            self.places[self.cursor[0]] = value
            self.cursor[0] += 1

    def arguments(self) -> dict[str, Any]:
        return {} if self.places is None else {"feat_cache": self.places, "feat_idx": self.cursor}


def _cache_of(feat_cache: Any, feat_idx: Any) -> _Cache:
    if feat_cache is not None and feat_idx is None:
        raise NotUnderstoodError("was given a cache without its counter")
    return _Cache(feat_cache, feat_idx)


def _continued(prologue: Prologue, cache: _Cache) -> Tensor | ops.Gained:
    """A convolution's input after the two frames before it. Zeros come before the first frame."""
    earlier = cache.peek()
    known = earlier.shape[2] if isinstance(earlier, Tensor) else 0
    dtype = prologue.like.dtype if prologue.gains is None else torch.float16
    if room := rings.extend(earlier, prologue.like, dtype):
        padded, kept = room
        prologue.write(slice(None), padded[:, 2:])
        cache.keep(kept)
    elif not known and prologue.like.shape[1] == 1:  # Only the last tap sees anything: a third of the work.
        padded = clips.with_room(prologue, 0)
        cache.keep(from_clip(padded))
    else:
        padded = clips.with_room(prologue, 2)
        if known < 2:
            padded[:, : 2 - known] = 0
        if known:
            padded[:, 2 - known : 2] = earlier.permute(0, 2, 3, 4, 1)
        del earlier
        cache.keep(from_clip(padded[:, -2:].clone()))
    return padded if prologue.gains is None else ops.Gained(padded, prologue.gains)


def _convolve(call: Call, conv: Any, padded: Any, *added: Tensor) -> Tensor:
    """With the bias, and then a residual, only if they are `added`."""
    weight = call.parameter(conv, "weight")
    if type(padded) is ops.Gained:
        return ops.fp16_conv(padded, weight[:, :, -padded.values.shape[1] :], *added).values
    return ops.conv_over_clip(padded, weight[:, :, -padded.shape[1] :], *added).values


def _normalised(call: Call, norm: Any, x: Tensor, reader: Any = None, bias: Tensor | None = None) -> Prologue:
    """With SiLU if a convolution is its `reader`."""
    gamma, length, silu = call.parameter(norm, "gamma").flatten(), float(norm.scale), reader is not None
    gains = ops.fp16_gains(call.parameter(reader, "weight"), gamma) if silu else None
    return Prologue(
        x, lambda some, out: ops.pixel_norm(x[some], bias, gamma, length, silu, out, gains), gains
    )


def _resnet(call: Call, block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    cache, projection = _cache_of(feat_cache, feat_idx), block.conv_shortcut
    clips.require_classes(call, (block.nonlinearity, nn.SiLU), (block.dropout, nn.Dropout))
    for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
        _require_norm(call, norm)
        _require_conv(call, conv, _CUBE)
    is_projected = not call.owns(projection, nn.Identity)
    if is_projected:
        _require_conv(call, projection, _POINT)
    clip = as_clip(x)
    first, second = block.conv1, block.conv2
    hidden: Any = _convolve(call, first, _continued(_normalised(call, block.norm1, clip, first), cache))
    hidden = _continued(_normalised(call, block.norm2, hidden, second, call.parameter(first, "bias")), cache)
    shortcut = clips.pointwise(call, projection, clip) if is_projected else clip
    return clips.hand_on(call, _convolve(call, second, hidden, call.parameter(second, "bias"), shortcut))


def _attention(call: Call, block: Any, x: Tensor) -> Tensor:
    _require_norm(call, block.norm)
    for conv in (block.to_qkv, block.proj):
        clips.require_classes(call, (conv, nn.Conv2d))
        if (conv.kernel_size, conv.stride, conv.padding, conv.groups) != ((1, 1), (1, 1), (0, 0), 1):
            raise NotUnderstoodError("has an unusual convolution")
    clip = as_clip(x)
    tokens = clips.with_room(_normalised(call, block.norm, clip), 0).flatten(2, 3).flatten(0, 1)
    q, k, v = clips.pointwise(call, block.to_qkv, tokens).chunk(3, 2)
    update = clips.pointwise(call, block.proj, ops.attention(q, k, v, heads=1))
    return clips.hand_on(call, update.view(clip.shape).add_(clip))


def _resample(call: Call, block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    cache = _cache_of(feat_cache, feat_idx)
    clips.require_classes(call, (block.resample, nn.Sequential))
    if block.mode not in ("upsample2d", "upsample3d", "downsample2d", "downsample3d") or (
        len(block.resample) != 2
    ):
        raise NotUnderstoodError("resamples in an unusual way")
    over_frames = block.mode.endswith("3d") and feat_cache is not None
    resample = _upsample if block.mode.startswith("up") else _downsample
    return clips.hand_on(call, resample(call, block, as_clip(x), cache if over_frames else None))


def _upsample(call: Call, block: Any, clip: Tensor, cache: _Cache | None) -> Tensor:
    enlarge, conv = block.resample
    clips.require_classes(call, (enlarge, _UPSAMPLERS))
    clips.require_doubling(call, conv)
    if (enlarge.scale_factor, enlarge.mode) != ((2.0, 2.0), "nearest-exact"):
        raise NotUnderstoodError("resamples in an unusual way")
    if cache is not None:
        _require_conv(call, block.time_conv, _LINE)
        if cache.peek() is None:
            cache.keep(_FIRST_PASSED)
        else:  # Each half of the channels becomes a frame.
            halves = _convolve(call, block.time_conv, _continued(clips.unchanged(clip), cache))
            halves = halves.unflatten(4, (2, -1)).permute(0, 1, 4, 2, 3, 5)
            bias = call.parameter(block.time_conv, "bias").view(2, 1, 1, -1)
            clip = torch.add(halves, bias, out=halves.new_empty(halves.shape)).flatten(1, 2)
    return clips.double(call, conv, clip)


def _downsample(call: Call, block: Any, clip: Tensor, cache: _Cache | None) -> Tensor:
    pad, conv = block.resample
    clips.require_classes(call, (pad, nn.ZeroPad2d))
    if (pad.padding, pad.value) != ((0, 1, 0, 1), 0):
        raise NotUnderstoodError("resamples in an unusual way")
    if cache is None:
        return clips.halve(call, conv, clip)
    _require_conv(call, block.time_conv, _LINE, frame_stride=2)
    clip, earlier = clips.halve(call, conv, clip), cache.peek()
    cache.keep(from_clip(clip[:, -1:].clone()))
    if earlier is None:
        return clip
    joined = torch.cat([as_clip(earlier[:, :, -1:]), clip], 1)
    return ops.conv_over_clip(joined, *call.weight_and_bias(block.time_conv), stride=(2, 1, 1)).values


def _residual_down(call: Call, block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    """A level of Wan 2.2's encoder, whose shortcut averages the pixels of each patch."""
    shortcut = block.avg_shortcut
    clips.require_classes(call, (shortcut, autoencoder_kl_wan.AvgDown3D))
    out, clip = _main_path(call, (*block.resnets, block.downsampler), x, _cache_of(feat_cache, feat_idx))
    if missing := -clip.shape[1] % shortcut.factor_t:
        clip = F.pad(clip, (*[0] * 6, missing, 0))
    size = shortcut.factor_t, shortcut.factor_s, shortcut.factor_s
    means = patches.group_means(patches.split(clip, size).movedim(7, 4), shortcut.group_size)
    return clips.hand_on(call, out + means)


def _residual_up(
    call: Call, block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False
) -> Tensor:
    """A level of Wan 2.2's decoder, whose shortcut spreads each pixel's channels over a patch."""
    shortcut = block.avg_shortcut
    if shortcut is not None:
        clips.require_classes(call, (shortcut, autoencoder_kl_wan.DupUp3D))
    out, clip = _main_path(call, (*block.resnets, block.upsampler), x, _cache_of(feat_cache, feat_idx))
    if shortcut is None:
        return clips.hand_on(call, out)
    size = shortcut.factor_t, shortcut.factor_s, shortcut.factor_s
    # At the released widths this is a view, so the copies are never written.
    copies = clip[..., None].expand(*clip.shape, shortcut.repeats).reshape(*clip.shape[:4], -1, *size)
    copies = copies.movedim(4, 7)
    if not first_chunk and out.shape[1] == clip.shape[1] * size[0]:
        total = out.new_empty(out.shape)
        torch.add(patches.split(out, size), copies, out=patches.split(total, size))
        return clips.hand_on(call, total)
    return clips.hand_on(call, out + patches.join(copies)[:, size[0] - 1 if first_chunk else 0 :])


def _main_path(call: Call, blocks: tuple[Any, ...], x: Tensor, cache: _Cache) -> tuple[Tensor, Tensor]:
    """The output of `blocks`, and their input, as clips."""
    clip = as_clip(x if call.trusted else x.clone())  # A hook may write into its input.
    for block in blocks:
        if block is not None:
            x = block(x, **cache.arguments())
    return as_clip(x), clip


def _encoder(call: Call, model: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    cache = _cache_of(feat_cache, feat_idx)
    cached = {} if feat_cache is None else {"feat_cache": feat_cache, "feat_idx": feat_idx}
    x = _enter(call, model, x, cache)
    for block in (*model.down_blocks, model.mid_block):
        x = block(x, **cached)
    return _leave(call, model, x, cache)


def _decoder(
    call: Call, model: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False
) -> Tensor:
    cache = _cache_of(feat_cache, feat_idx)
    cached = {} if feat_cache is None else {"feat_cache": feat_cache, "feat_idx": feat_idx}
    # diffusers' own blocks would bring a ring to a halt.
    in_rings = call.owns_caches and not call.fallbacks and feat_cache is not None and rings.gather(feat_cache)
    x = model.mid_block(_enter(call, model, x, cache), **cached)
    if isinstance(model, autoencoder_kl_wan.WanDecoder3d):
        cached["first_chunk"] = first_chunk
    levels = list(model.up_blocks)
    while levels and not (in_rings and x.shape[2] > rings.STEP):
        x = levels.pop(0)(x, **cached)
    if not levels:
        return _leave(call, model, x, cache)
    # The large levels take a few frames at a time, which frees the memory that the rings need.
    outputs, place = [], feat_idx[0]
    for frames in x.split(rings.STEP, 2):
        feat_idx[0] = place
        for level in levels:
            frames = level(frames, **cached)
        outputs.append(_leave(call, model, frames, cache))
    return torch.cat(outputs, 2)


def _enter(call: Call, model: Any, x: Tensor, cache: _Cache) -> Tensor:
    """Also checks what `_leave` needs, while the cache is untouched."""
    clips.require_classes(call, (model.nonlinearity, nn.SiLU))
    _require_norm(call, model.norm_out)
    for conv in (model.conv_in, model.conv_out):
        _require_conv(call, conv, _CUBE)
    prologue = clips.unchanged(x.permute(0, 2, 3, 4, 1))
    bias = call.parameter(model.conv_in, "bias")
    return clips.hand_on(call, _convolve(call, model.conv_in, _continued(prologue, cache), bias))


def _leave(call: Call, model: Any, x: Tensor, cache: _Cache) -> Tensor:
    padded = _continued(_normalised(call, model.norm_out, as_clip(x), model.conv_out), cache)
    weight, bias = call.weight_and_bias(model.conv_out)
    if isinstance(padded, ops.Gained):
        return clips.as_output(_convolve(call, model.conv_out, padded), bias)
    return ops.thin_conv(padded, weight[:, :, -padded.shape[1] :], bias)


def _encode_in_bands(call: Call, vae: Any, x: Tensor) -> Tensor:
    if vae.use_tiling:
        return type(vae)._encode(vae, x)
    model = vae.encoder
    _start_bands(call, vae, model, x)
    if (side := vae.config.get("patch_size")) is not None:
        x = autoencoder_kl_wan.patchify(x, side)
    chunks = [x[:, :, max(0, end - 4) : end] for end in range(1, x.shape[2] + 1, 4)]
    new_caches = partial(_new_caches, model, len(chunks))
    links = [Link(partial(_enter, call, model), model.conv_in.out_channels, reach=1)]
    links += (_link(call, block) for block in model.down_blocks)
    middles: list[list[Tensor]] = [[] for _ in chunks]
    with call.source.acquire(model):
        for index, _, band in chains.through_chunks(links, chunks, call.slice_elements, new_caches):
            middles[index].append(band.clone())
        outputs = [
            _leave(call, model, model.mid_block(torch.cat(middle, 3), **cache.arguments()), cache)
            for middle, cache in zip(middles, new_caches(), strict=True)
        ]
    return vae.quant_conv(torch.cat(outputs, 2))


def _decode_in_bands(call: Call, vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    if vae.use_tiling:
        return type(vae)._decode(vae, z, return_dict)
    model = vae.decoder
    _start_bands(call, vae, model, z)
    new_caches = partial(_new_caches, model, z.shape[2])
    links = [_link(call, block) for level in model.up_blocks for block in _blocks_of(call, level)]
    links.append(Link(partial(_leave, call, model), model.conv_out.out_channels, reach=1))
    # The middle block attends over whole frames. The blocks of its size stay whole too: they are small.
    whole = next((index for index, link in enumerate(links) if link.growth != 1), 0)

    def to_middle(x: Tensor, cache: _Cache) -> Tensor:
        x = model.mid_block(_enter(call, model, x, cache), **cache.arguments())
        for link in links[:whole]:
            x = link.work(x, cache)
        return x

    frames = 2 ** sum(getattr(block, "mode", None) == "upsample3d" for block in model.modules())
    size = (int(side * math.prod(link.growth for link in links)) for side in z.shape[3:])
    video = z.new_empty((len(z), model.conv_out.out_channels, 1 + frames * (z.shape[2] - 1), *size))
    with call.source.acquire(model):
        chunks = list(map(to_middle, vae.post_quant_conv(z).split(1, 2), new_caches()))
        for index, rows, band in chains.through_chunks(
            links[whole:], chunks, call.slice_elements, new_caches
        ):
            video[:, :, max(0, 1 + frames * (index - 1)) : 1 + frames * index, rows] = band
    if (side := vae.config.get("patch_size")) is not None:
        video = autoencoder_kl_wan.unpatchify(video, side)
    video.clamp_(-1, 1)
    return DecoderOutput(sample=video) if return_dict else (video,)


def _start_bands(call: Call, vae: Any, model: Any, x: Tensor) -> None:
    """`model` is the half whose forward the bands stand in for."""
    classes: tuple[Any, ...] = (*_classes("Encoder3d"), *_classes("Decoder3d"))
    if all(type(model).forward is not cls.forward for cls in classes) or model in call.failed_probe:
        raise NotUnderstoodError(f"cannot work in bands with this {type(model).__name__}")
    vae.clear_cache()  # The call that failed has left it full.
    bands.release_cached_memory(x)


def _new_caches(model: Any, chunks: int) -> list[_Cache]:
    """One for each chunk, all with the same places. A lone chunk needs none."""
    places = [None] * sum(isinstance(layer, nn.Conv3d) for layer in model.modules()) if chunks > 1 else None
    return [_Cache(places, [0], is_first=index == 0) for index in range(chunks)]


def _blocks_of(call: Call, level: Any) -> Iterator[Any]:
    if type(level) is autoencoder_kl_wan.WanResidualUpBlock:
        yield level
    else:
        clips.require_classes(call, (level, _classes("UpBlock")))
        yield from (*level.resnets, *(level.upsamplers or ())[:1])


def _link(call: Call, block: Any) -> Link:
    run, is_up = chains.checked(call, block), type(block) is autoencoder_kl_wan.WanResidualUpBlock

    def work(x: Tensor, cache: _Cache) -> Tensor:
        return run(x, **cache.arguments(), **{"first_chunk": cache.is_first} if is_up else {})

    if is_up or type(block) is autoencoder_kl_wan.WanResidualDownBlock:  # Its shortcut spans its blocks.
        blocks = (*block.resnets, block.upsampler if is_up else block.downsampler)
        parts = [_link(call, part) for part in blocks if part is not None]
        return Link(
            work, max(part.channels for part in parts), sum(part.reach for part in parts), parts[-1].growth
        )
    clips.require_classes(call, (block, (*_classes("ResidualBlock"), *_classes("Resample"))))
    if type(block) in _classes("ResidualBlock"):
        return Link(work, block.out_dim, reach=2)
    if block.mode.startswith("up"):
        return Link(work, block.dim, reach=1, growth=2)
    if block.mode.startswith("down"):
        clips.require_halving(call, block.resample[-1])
    return Link(work, block.dim, reach=2, growth=bands.HALF)


def _require_norm(call: Call, norm: Any) -> None:
    clips.require_classes(call, (norm, _NORMS))
    if not norm.channel_first or isinstance(norm.bias, Tensor) or norm.bias:
        raise NotUnderstoodError("has an unusual norm")


def _require_conv(call: Call, conv: Any, size: tuple[int, ...], frame_stride: int = 1) -> None:
    clips.require_classes(call, (conv, _CONVOLUTIONS))
    clips.require_geometry(conv, size, (0, 0, 0), (frame_stride, 1, 1))
    if conv._padding != (*[size[1] // 2] * 4, size[0] - 1 if frame_stride == 1 else 0, 0):
        raise NotUnderstoodError("has an unusual convolution")


def _in_chunks(forward: Callable[..., Tensor], inputs: dict[str, Any]) -> list[Tensor]:
    places = [None] * 32
    return [forward(x, feat_cache=places, feat_idx=[0]) for x in inputs["x"].split([1, 2, 2], 2)]


def _chunked_example(channels: int, **settings: Any) -> Example:
    return Example(settings, {"x": Noise((2, channels, 5, 4, 6))}, _in_chunks)


def _in_chunks_from_first(forward: Callable[..., Tensor], inputs: dict[str, Any]) -> list[Tensor]:
    places, chunks = [None] * 32, enumerate(inputs["x"].split([1, 2, 2], 2))
    return [forward(x, feat_cache=places, feat_idx=[0], first_chunk=not index) for index, x in chunks]


def _few_channels(in_dim: int, out_dim: int) -> dict[str, int]:
    """Only the ratio matters to a shortcut. The blocks within have probes of their own."""
    unit = math.gcd(in_dim, out_dim)
    return {"in_dim": 8 * in_dim // unit, "out_dim": 8 * out_dim // unit, "num_res_blocks": 1}


def _residual_down_example(block: Any) -> Example:
    shortcut = block.avg_shortcut
    widths = _few_channels(shortcut.in_channels, shortcut.out_channels)
    flags = {"temperal_downsample": shortcut.factor_t > 1, "down_flag": shortcut.factor_s > 1}
    return _chunked_example(widths["in_dim"], dropout=0.0, **widths, **flags)


def _residual_up_example(block: Any) -> Example:
    widths, enlarges = _few_channels(block.in_dim, block.out_dim), block.avg_shortcut is not None
    flags = {"temperal_upsample": enlarges and block.avg_shortcut.factor_t > 1, "up_flag": enlarges}
    return _chunked_example(widths["in_dim"], **widths, **flags)._replace(drive=_in_chunks_from_first)


def _vae_example(method: str, vae: Any) -> Example:
    settings = {
        "base_dim": 8,
        "z_dim": 4,
        "dim_mult": [1, 1],
        "num_res_blocks": 1,
        "temperal_downsample": [True],
    }
    settings |= {key: vae.config[key] for key in ("is_residual", "patch_size") if key in vae.config}
    side = vae.config.get("patch_size") or 1
    if side > 1:
        settings |= {"in_channels": 3 * side**2, "out_channels": 3 * side**2}
    inputs = (
        {"z": Noise((2, 4, 3, 2, 3))} if method == "_decode" else {"x": Noise((2, 3, 9, 4 * side, 6 * side))}
    )
    return Example(settings, inputs, _call_encode if method == "_encode" else _call_decode)


def _call_encode(vae: Any, inputs: dict[str, Any]) -> Any:
    """The probe hands over either the VAE or its rewrite."""
    return getattr(vae, "_encode", vae)(**inputs)


def _call_decode(vae: Any, inputs: dict[str, Any]) -> Any:
    return getattr(vae, "_decode", vae)(**inputs)


_TINY = {"dim": 16, "z_dim": 16, "dim_mult": [1], "num_res_blocks": 0}
_BY_NAME = {
    "ResidualBlock": Rewrite(
        _resnet, lambda block: _chunked_example(block.in_dim, in_dim=block.in_dim, out_dim=block.out_dim)
    ),
    "AttentionBlock": Rewrite(
        _attention, lambda block: Example({"dim": block.dim}, {"x": Noise((2, block.dim, 2, 4, 6))})
    ),
    "Resample": Rewrite(_resample, lambda block: _chunked_example(block.dim, dim=block.dim, mode=block.mode)),
    # OneDiff's handles are subclasses of a VAE's halves.
    "Encoder3d": Rewrite(
        _encoder, lambda model: _chunked_example(3, **_TINY), calls_blocks=True, serves_subclasses=True
    ),
    "Decoder3d": Rewrite(
        _decoder, lambda model: _chunked_example(16, **_TINY), calls_blocks=True, serves_subclasses=True
    ),
}
_REWRITES = {cls: rewrite for name, rewrite in _BY_NAME.items() for cls in _classes(name)}
# A band goes through all chunks before the next one starts, so these replace the loops over chunks.
_IN_BANDS = {
    method: Rewrite(forward, partial(_vae_example, method))
    for method, forward in (("_encode", _encode_in_bands), ("_decode", _decode_in_bands))
}
QWEN_IMAGE = causal_vae(rewrites=_REWRITES, oom_rewrites=_IN_BANDS)
_WITH_SHORTCUTS = _REWRITES | {
    autoencoder_kl_wan.WanResidualDownBlock: Rewrite(
        _residual_down, _residual_down_example, calls_blocks=True
    ),
    autoencoder_kl_wan.WanResidualUpBlock: Rewrite(_residual_up, _residual_up_example, calls_blocks=True),
}
# Wan's makers run it in fp32. Only the VAE of Wan 2.2's 5B model has patches.
WAN = causal_vae(
    rewrites=_WITH_SHORTCUTS,
    oom_rewrites=_IN_BANDS,
    dtype=torch.float32,
    fps=lambda config: 24 if config.patch_size else 16,
)
