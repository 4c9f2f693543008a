"""How much memory a step will take, estimated from the tensors that the VAE keeps for its backward pass."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.errors import SurestepError, one_line
from surestep.recompute import layer, offload
from surestep.recompute.families import family_of
from surestep.recompute.prologues import Prologue
from surestep.train.config.settings import Settings
from surestep.train.losses.lpips import PIXELS_AT_ONCE

# Bytes under autocast, from counts of the live tensors. In fp32 they are taken to be twice as many.
_PER_SLICE_ELEMENT = 26
_BESIDE_TEMPORARIES = 4  # for each element of a slice
_PER_LPIPS_PIXEL = 4500
_PER_DISCRIMINATOR_PIXEL = 240
# Bytes in any precision: the clip, its reconstruction and gradients; VGG16; the discriminators and Adam.
_PER_PIXEL = 60
_FOR_LPIPS, _FOR_DISCRIMINATORS = 59_000_000, 102_000_000
_NOT_RGB = "this VAE cannot reconstruct RGB frames; check its in_channels and out_channels"


class _Size(NamedTuple):
    nbytes: float  # in half precision
    window: float  # the elements that one slice reads


class _Activation(NamedTuple):
    """An activation, in proportion to the clip."""

    temporal_ratio: float
    elements_per_pixel: float

    def length(self, frames: int) -> float:
        return 1 + self.temporal_ratio * (frames - 1)

    def at(self, frames: int, frame_pixels: int) -> _Size:
        length, width = self.length(frames), self.elements_per_pixel * frame_pixels
        return _Size(2 * length * width, min(length, max(1, layer.SLICE_ELEMENTS // width) + 2) * width)


def loss_bytes(frames: int, frame_pixels: int, has_lpips: bool, is_adversarial: bool) -> int:
    """Under autocast. LPIPS and the discriminators run one after the other."""
    lpips = _PER_LPIPS_PIXEL * min(frames * frame_pixels, max(PIXELS_AT_ONCE, frame_pixels))
    return max(lpips * has_lpips, _PER_DISCRIMINATOR_PIXEL * frames * frame_pixels * is_adversarial)


class MemoryModel:
    def __init__(self, vae: Any, settings: Settings) -> None:
        self._loss = settings.loss
        self._element = 4 if settings.trainer.precision == "32" else 2
        # A trained weight has a gradient, two moments and an EMA.
        self._fixed = sum(weight.nbytes * (5 if weight.requires_grad else 1) for weight in vae.parameters())
        self._movable_state = 3 * sum(
            weight.nbytes
            for weight in vae.parameters()
            if weight.requires_grad and weight.nbytes >= offload.SMALLEST
        )
        self._temporaries = family_of(type(vae)).norm.temporaries
        self._fixed += _FOR_LPIPS * bool(self._loss.perceptual_weight) + _FOR_DISCRIMINATORS * bool(
            self._loss.disc_factor
        )
        encoder, self._decoder = _trace_activations(vae)
        self._encoder = encoder if settings.model.trains_encoder else []

    def peak(self, batch_size: int, frames: int, side: int) -> float:
        """Allocated bytes if nothing is offloaded, the GAN phase included."""
        return self._fixed + self._step(self._pass, batch_size, frames, side)

    def floor(self, batch_size: int, frames: int, side: int) -> float:
        """The same if everything is offloaded that can be."""
        least = self._fixed - self._movable_state + self._step(self._offloaded_pass, batch_size, frames, side)
        return min(least, self.peak(batch_size, frames, side))

    def offloaded(self, batch_size: int, frames: int, side: int, vram: int) -> float:
        """The bytes of RAM that it takes to fit."""
        return max(0, self.peak(batch_size, frames, side) - offload.USABLE * vram)

    def validation_floor(self, frames: int, side: int) -> float:
        """Without gradients, a clip takes at least the input and the output of the largest layer."""
        largest = max(tensor.length(frames) * tensor.elements_per_pixel for tensor in self._decoder)
        return self._fixed - self._movable_state + 2 * self._element * largest * side**2

    def _step(self, one_pass: Callable[..., float], batch_size: int, frames: int, side: int) -> float:
        losses = loss_bytes(
            batch_size * frames, side**2, bool(self._loss.perceptual_weight), bool(self._loss.disc_factor)
        )
        decoder, encoder = (
            [tensor.at(frames, batch_size * side**2) for tensor in kept]
            for kept in (self._decoder, self._encoder)
        )
        passes = one_pass(decoder, batch_size, losses), one_pass(encoder, batch_size, 0)
        return _PER_PIXEL * frames * batch_size * side**2 + max(passes) * self._element / 2

    def _pass(self, kept: list[_Size], batch_size: int, at_the_end: float) -> float:
        """In half precision. Going back through a block takes what came before it, and three gradients."""
        sizes = [tensor.nbytes for tensor in kept]
        peaks = [sum(sizes) + at_the_end]
        for held, (given, made), tensor in zip(accumulate(sizes), pairwise(sizes), kept, strict=False):
            peaks.append(held + 2 * made + max(given, made) + _PER_SLICE_ELEMENT * tensor.window)
        return max(peaks)

    def _offloaded_pass(self, kept: list[_Size], batch_size: int, at_the_end: float) -> float:
        """Only one stage's input is on the GPU, with its output's gradient and what the stage makes."""
        peaks = [at_the_end]
        for given, made in pairwise(kept):
            is_resampler = made.nbytes > 2 * given.nbytes
            shares_buffers = batch_size == 1 and given.nbytes >= 2 * made.nbytes
            hidden = 0 if is_resampler or shares_buffers else made.nbytes
            own = hidden + max(hidden, given.nbytes)
            temporaries = Prologue.temporaries if is_resampler else self._temporaries
            in_slice = (2 * temporaries + _BESIDE_TEMPORARIES) * max(given.window, made.window)
            peaks.append(given.nbytes + made.nbytes + own + in_slice)
        return max(peaks)


def _trace_activations(vae: Any) -> tuple[list[_Activation], list[_Activation]]:
    """What the encoder and the decoder save for the backward pass, from a short clip on the meta device."""
    family = family_of(type(vae))
    later_frames, side = 0 if family.is_for_images else family.frame_step(vae), 2 * family.size_step(vae)
    with torch.device("meta"), torch.enable_grad():
        meta_vae = type(vae).from_config(vae.config)
        clip = torch.empty(1, 3, 1 + later_frames, side, side)
        try:
            encoder, moments = _saved_shapes(lambda: family.encode(meta_vae, clip))
            decoder, fake = _saved_shapes(lambda: family.decode(meta_vae, moments.chunk(2, 1)[0]))
        except RuntimeError as error:
            raise SurestepError(f"{_NOT_RGB}: {one_line(error)}") from error
    if fake.shape[1] != 3:
        raise SurestepError(f"{_NOT_RGB}: it returns {fake.shape[1]} channels")

    def per_pixel(shape: torch.Size) -> _Activation:
        return _Activation((shape[1] - 1) / max(1, later_frames), shape[2:].numel() / side**2)

    return list(map(per_pixel, encoder)), list(map(per_pixel, decoder))


def _saved_shapes(run: Callable[[], Tensor]) -> tuple[list[torch.Size], Tensor]:
    shapes = []

    def note(tensor: Tensor) -> Tensor:
        # A stage saves its input first, and then weights and the latent, all of which it shares.
        if tensor.dim() == 5 and len(tensor) == 1 and tensor.is_contiguous():
            shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return shapes, run()
