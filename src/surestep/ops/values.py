"""What ops take and return besides plain tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.utils import hadamard


@dataclass(frozen=True)
class Format:
    """An 8-bit number format, with one scale for each row."""

    name: str
    dtype: torch.dtype
    largest: float
    # Its matmuls take only channels that are a multiple of this.
    alignment: int


FP8 = Format("FP8", torch.float8_e4m3fn, largest=448.0, alignment=16)
# Its steps are even, so one large channel would coarsen all the others. Rows are therefore rotated first.
INT8 = Format("INT8", torch.int8, largest=127.0, alignment=16)
FORMATS = {each.dtype: each for each in (FP8, INT8)}


class FeatureMap(NamedTuple):
    """Contiguous values, and perhaps the GroupNorm moments of the image that they are, or are a band of.

    A clip's moments are those of its frames.
    """

    values: Tensor
    moments: Tensor | None = None


@dataclass(frozen=True)
class Quantized:
    """Stands for `values × scales` in `dtype`, rotated back if they are INT8.

    It has those of a tensor's methods that leave rows whole.
    """

    values: Tensor
    scales: Tensor
    dtype: torch.dtype

    @classmethod
    def empty(cls, shape: tuple[int, ...], like: Tensor, out_format: Format = FP8) -> "Quantized":
        scales = like.new_empty(shape[:-1], dtype=torch.float32)
        return cls(like.new_empty(shape, dtype=out_format.dtype), scales, like.dtype)

    @property
    def format(self) -> Format:
        return FORMATS[self.values.dtype]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> "Quantized":
        return Quantized(self.values[index], self.scales[index], self.dtype)

    def flatten(self, first: int, last: int) -> "Quantized":
        return Quantized(self.values.flatten(first, last), self.scales.flatten(first, last), self.dtype)

    def chunk(self, count: int, axis: int = 0) -> list["Quantized"]:
        pieces = zip(self.values.chunk(count, axis), self.scales.chunk(count, axis), strict=True)
        return [Quantized(*piece, self.dtype) for piece in pieces]

    def new_empty(self, shape: tuple[int, ...]) -> Tensor:
        return self.values.new_empty(shape, dtype=self.dtype)

    def dequantize(self) -> Tensor:
        upcast = self.values.to(self.dtype)
        upcast = hadamard.rotate(upcast) if self.format is INT8 else upcast
        return torch.mul(upcast, self.scales[..., None], out=upcast)


def empty_tokens(shape: tuple[int, ...], like: Tensor, out_format: Format | None) -> Any:
    return like.new_empty(shape) if out_format is None else Quantized.empty(shape, like, out_format)


def buffers_of(x: Tensor | Quantized) -> tuple[Tensor, ...]:
    return (x.values, x.scales) if isinstance(x, Quantized) else (x,)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
