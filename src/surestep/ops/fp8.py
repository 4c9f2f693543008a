"""Tensors in FP8 with a scale for each row, and their products."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.errors import one_line
from surestep.ops.backend import HALVES, kernels_for, require, why_no_kernels
from surestep.ops.distance import distance

FORMAT, _LARGEST = torch.float8_e4m3fn, 448.0
ALIGNMENT = 16
_WIDEST_ROW = 16384


@dataclass(frozen=True)
class Narrow:
    """Stands for `values × scales` in `dtype`. It has those of a tensor's methods that leave rows whole."""

    values: Tensor
    scales: Tensor
    dtype: torch.dtype

    @classmethod
    def empty(cls, shape: tuple[int, ...], like: Tensor) -> "Narrow":
        scales = like.new_empty(shape[:-1], dtype=torch.float32)
        return cls(like.new_empty(shape, dtype=FORMAT), scales, like.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> "Narrow":
        return Narrow(self.values[index], self.scales[index], self.dtype)

    def flatten(self, first: int, last: int) -> "Narrow":
        return Narrow(self.values.flatten(first, last), self.scales.flatten(first, last), self.dtype)

    def chunk(self, count: int, axis: int = 0) -> list["Narrow"]:
        pieces = zip(self.values.chunk(count, axis), self.scales.chunk(count, axis), strict=True)
        return [Narrow(*piece, self.dtype) for piece in pieces]

    def new_empty(self, shape: tuple[int, ...]) -> Tensor:
        return self.values.new_empty(shape, dtype=self.dtype)

    def widen(self) -> Tensor:
        wide = self.values.to(self.dtype)
        return torch.mul(wide, self.scales[..., None], out=wide)


def buffers_of(x: Tensor | Narrow) -> tuple[Tensor, ...]:
    return (x.values, x.scales) if isinstance(x, Narrow) else (x,)


def narrow(x: Tensor | None, raw: Tensor | None = None) -> Narrow:
    """The channels of `x`, followed by the GELU (by tanh) of those of `raw`."""
    parts = [part for part in (x, raw) if part is not None]
    first, widths = parts[0], [part.shape[-1] for part in parts]
    require(first.shape[:-1] == parts[-1].shape[:-1], "the joined rows differ in number")
    out = Narrow.empty((*first.shape[:-1], sum(widths)), first)
    if max(widths) <= _WIDEST_ROW and (kernels := kernels_for(*parts)):
        dense = (None if part is None else part.contiguous() for part in (x, raw))
        kernels.narrowing.narrow(*dense, out.values, out.scales)
        return out
    if raw is not None:
        parts[-1] = F.gelu(raw, approximate="tanh")
    return narrow_into(out, torch.cat(parts, -1))


def narrow_into(out: Narrow, x: Tensor) -> Narrow:
    """By PyTorch's operations, which every card has."""
    peaks = torch.linalg.vector_norm(x, torch.inf, -1).float()
    out.scales.copy_(peaks.clamp_(min=1e-30) / _LARGEST)
    out.values.copy_((x / out.scales[..., None]).clamp_(-_LARGEST, _LARGEST))
    return out


def narrow_pictures(x: Tensor, frames: int) -> Narrow:
    """With one scale for each run of `frames` samples."""
    clips = x.reshape(len(x) // frames, -1)
    out = narrow_into(Narrow.empty(clips.shape, x), clips)
    return Narrow(out.values.view(x.shape), out.scales.repeat_interleave(frames).view(-1, 1, 1), x.dtype)


def product(x: Tensor | Narrow, weight: Narrow, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`linear`. `out` is [rows, channels]."""
    rows = (x if isinstance(x, Narrow) else narrow(x)).flatten(0, len(x.shape) - 2)
    if not rows.values.is_cuda:
        result = (rows.values.float() @ weight.values.float().T) * rows.scales[:, None] * weight.scales
        result = (result if bias is None else result + bias).to(x.dtype)
    else:
        scales = rows.scales.contiguous()
        result = torch._scaled_mm(
            rows.values.contiguous(),
            weight.values.T,
            (scales.clone() if scales.data_ptr() % ALIGNMENT else scales)[:, None],
            weight.scales[None],
            bias,
            out_dtype=x.dtype,
            use_fast_accum=True,
            **({"out": out} if out is not None and out.is_contiguous() else {}),
        )
    if out is not None and result is not out:
        result = out.copy_(result)
    return result.view(*x.shape[:-1], -1)


def has_fp8_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Without our kernels, narrowing would cost more than the products save."""
    return dtype in HALVES and not why_no_kernels(device) and _has_sound_products(device, dtype)


@cache
def _has_sound_products(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return False

    def multiply(drawn: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, bias = drawn[:1216].view(19, 64), drawn[-3072:].view(48, 64), drawn[:48]
        expected = F.linear(x, weight, bias)
        x, weight, bias = (tensor.to(device, dtype) for tensor in (x, weight, bias))
        return product(x, narrow(weight), bias), expected

    return is_sound("products", multiply)


def is_sound(name: str, trial: Callable[[Tensor], tuple[Tensor, Tensor]]) -> bool:
    """From random numbers, `trial` makes a result in FP8 and an exact one. Warns if they differ."""
    drawn = torch.randn(8192, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    try:
        apart = distance(*trial(drawn))
        fault = None if apart < 0.08 else f"are off by {apart:.1e}"  # Twice what the rounding gives.
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        fault = f"failed with {one_line(error)}"
    if fault:
        warnings.warn(f"surestep computes in 16 bits, since FP8 {name} {fault}", stacklevel=1)
    return fault is None
