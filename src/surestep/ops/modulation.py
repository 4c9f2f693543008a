"""A norm's affine, its modulation and SiLU as one step, and that step's backward pass.

Clips are [clips, frames, height, width, channels]. `gain` and `shift` are in fp32 or fp64. They are either
[clips, 1, 1, 1, channels], or have the clip's frames on a coarser grid, whose cells are squares of pixels.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels
from surestep.ops.moments import UPCAST_AT_ONCE
from surestep.ops.op import op


def _sizes(x: Tensor, gain: Tensor, *_: object) -> dict[str, tuple[int, ...]]:
    """A grid of two cells by two, which keep their side up to 2."""
    side = min(2, x.shape[2] // gain.shape[2])
    is_grid = (gain.shape[1], x.shape[2] * gain.shape[3]) == (x.shape[1], x.shape[3] * gain.shape[2])
    clip = (2, 2, *(side * min(2, cells) for cells in gain.shape[2:4])) if is_grid else (2, 2, 3, 5)
    sizes = dict.fromkeys(("x", "out", "gradient"), clip) | dict.fromkeys(("gain", "shift"), (2, 2, 2, 2))
    return sizes | {"slope": (2,), "intercept": (2,)}


def _suits_kernels(x: Tensor, gain: Tensor, shift: Tensor, other: Tensor, *_: object) -> bool:
    return has_kernels(x, other)


def modulate(x: Tensor, gain: Tensor, shift: Tensor, out: Tensor | None = None) -> Tensor:
    """`silu(x × gain + shift)`."""
    out = x.new_empty(x.shape) if out is None else out
    _check(x, gain, shift, out)
    return _modulate(x, gain, shift, out)


@op(sizes_of=_sizes)
def _modulate(x: Tensor, gain: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    for piece, result, gains, shifts in _by_cell([x, out], [gain, shift]):
        result.copy_(F.silu(torch.addcmul(shifts, piece, gains), inplace=True))
    return out


@_modulate.implementation("the kernel for a clip's modulation", _suits_kernels)
def _triton_modulate(x: Tensor, gain: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    return kernels().modulation.modulate(x.contiguous(), gain.contiguous(), shift.contiguous(), out)


def modulation_gradients(x: Tensor, gain: Tensor, shift: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Those of `gain` and `shift`, from that of `modulate`'s result."""
    _check(x, gain, shift, gradient)
    return _gradients(x, gain, shift, gradient)


@op(sizes_of=_sizes)
def _gradients(x: Tensor, gain: Tensor, shift: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    totals = gain.new_zeros(gain.shape), gain.new_zeros(gain.shape)
    for piece, given, gains, shifts, of_gain, of_shift in _by_cell([x, gradient], [gain, shift, *totals]):
        before_silu = _through_silu(given, torch.addcmul(shifts, piece, gains))
        of_shift += before_silu.sum_to_size(shifts.shape)
        of_gain += before_silu.mul_(piece).sum_to_size(gains.shape)
    return totals


@_gradients.implementation("the kernel for a modulation's gradients", _suits_kernels)
def _triton_gradients(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    return kernels().modulation.modulation_sums(*map(Tensor.contiguous, tensors))


def unmodulate(
    x: Tensor, gain: Tensor, shift: Tensor, gradient: Tensor, slope: Tensor, intercept: Tensor
) -> None:
    """Overwrite the gradient of `modulate`'s result with that of `x`, plus `x × slope + intercept`.

    That line, of [clips, channels], is the way through a norm's statistics. It is far smaller than the rest,
    so in half precision it survives only if the sum is rounded once.
    """
    line = (len(x), x.shape[4]), gain.dtype
    if not (slope.shape, slope.dtype) == (intercept.shape, intercept.dtype) == line:
        raise ValueError(
            f"unmodulate needs slope and intercept of shape {list(line[0])} and {gain.dtype}, "
            f"got {_describe(slope)} and {_describe(intercept)}"
        )
    _check(x, gain, shift, gradient)
    _unmodulate(x, gain, shift, gradient, slope, intercept)


@op(sizes_of=_sizes, writes="gradient")
def _unmodulate(
    x: Tensor, gain: Tensor, shift: Tensor, gradient: Tensor, slope: Tensor, intercept: Tensor
) -> None:
    slope, intercept = (term.view(len(x), 1, 1, 1, 1, 1, -1) for term in (slope, intercept))
    for piece, given, gains, shifts in _by_cell([x, gradient], [gain, shift]):
        before_silu = _through_silu(given, torch.addcmul(shifts, piece, gains))
        given.copy_(before_silu.mul_(gains).addcmul_(piece, slope).add_(intercept))


@_unmodulate.implementation("the kernel for a modulated clip's gradient", _suits_kernels)
def _triton_unmodulate(*tensors: Tensor) -> None:
    kernels().modulation.unmodulate(*map(Tensor.contiguous, tensors))


def _through_silu(gradient: Tensor, before: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(gradient.to(before.dtype), before)


def _by_cell(clips: list[Tensor], grids: list[Tensor]) -> Iterator[list[Tensor]]:
    """Views of a few frames at a time, in which the grids broadcast over their cells."""
    _, frames, high, wide, _ = grids[0].shape
    step = max(1, UPCAST_AT_ONCE // clips[0][:, 0].numel())
    clips = [clip.unflatten(3, (wide, -1)).unflatten(2, (high, -1)) for clip in clips]
    grids = [grid[:, :, :, None, :, None] for grid in grids]
    for start in range(0, clips[0].shape[1], step):
        run = slice(start, start + step)
        yield [*(clip[:, run] for clip in clips), *(grid if frames == 1 else grid[:, run] for grid in grids)]


def _check(x: Tensor, gain: Tensor, shift: Tensor, other: Tensor) -> None:
    clips, channels = len(x), x.shape[4]
    side = max(1, x.shape[2] // gain.shape[2])
    is_grid = (*gain.shape[:2], gain.shape[2] * side, gain.shape[3] * side, gain.shape[4]) == x.shape
    if not is_grid and gain.shape != (clips, 1, 1, 1, channels):
        raise ValueError(
            f"modulate needs a gain of shape {[clips, 1, 1, 1, channels]}, or one whose square cells tile "
            f"the clip of {list(x.shape)}, got {list(gain.shape)}"
        )
    upcast = x.device, torch.promote_types(x.dtype, torch.float32)
    if gain.shape != shift.shape or not (gain.device, gain.dtype) == (shift.device, shift.dtype) == upcast:
        raise ValueError(
            f"modulate needs gain and shift of one shape, in {upcast[1]} on {x.device}, "
            f"got {_describe(gain)} and {_describe(shift)}"
        )
    if other.shape != x.shape or not other.is_contiguous():
        raise ValueError(
            f"modulate needs a contiguous output or gradient of shape {list(x.shape)}, "
            f"got {list(other.shape)} with strides {other.stride()}"
        )


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} in {tensor.dtype} on {tensor.device}"
