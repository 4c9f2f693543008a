"""What one adapter does to one weight or bias: the arithmetic of LoRA, LoKr, LoHa and DoRA."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Delta:
    """Adds `scaling` times a matrix to a weight, whose dimensions after the first count as one.

    In this plain form, the matrix is the only tensor.
    """

    tensors: tuple[Tensor, ...]
    # Of the weight, as far as the file tells.
    shape: tuple[int, ...]
    scaling: float = 1.0
    # DoRA's norms: [outputs, 1, 1] or [1, inputs, 1].
    magnitude: Tensor | None = None
    # The places in `tensors` of those that have a row for each output.
    by_output: ClassVar[tuple[int, ...]] = (0,)

    @property
    def has_input_magnitudes(self) -> bool:
        return self.magnitude is not None and self.magnitude.shape[1] > 1

    def is_finite(self) -> bool:
        tensors = (*self.tensors, torch.tensor(self.scaling), self.magnitude)
        return all(tensor is None or tensor.float().isfinite().all() for tensor in tensors)

    def copy_to(self, device: torch.device) -> "Delta":
        tensors = tuple(tensor.detach().to(device, copy=True) for tensor in self.tensors)
        magnitude = None if self.magnitude is None else self.magnitude.detach().to(device, copy=True)
        return replace(self, tensors=tensors, magnitude=magnitude)

    def select(self, rows: Tensor) -> "Delta":
        """For a model that splits or reorders the outputs of the file's layer."""
        if rows.equal(torch.arange(self.shape[0])):
            return self
        tensors = tuple(
            tensor[rows] if place in self.by_output else tensor for place, tensor in enumerate(self.tensors)
        )
        magnitude = self.magnitude
        if magnitude is not None and not self.has_input_magnitudes:
            magnitude = magnitude[rows]
        return replace(self, tensors=tensors, shape=(len(rows), *self.shape[1:]), magnitude=magnitude)

    def merge_into(self, total: Tensor, original: Tensor, scale: float) -> None:
        """`total` is a contiguous fp32 matrix, which holds `original` and the earlier adapters."""
        tensors = [
            tensor.to(total.device, total.dtype if tensor.is_floating_point() else None)
            for tensor in self.tensors
        ]
        self._add(total, tensors, self.scaling * scale)
        if self.magnitude is None:
            return
        # As in PEFT, the norm is that of the original with this adapter alone.
        alone = torch.empty_like(total)
        alone.view(original.shape).copy_(original)
        self._add(alone, tensors, self.scaling * scale)
        shape = len(total), self.magnitude.shape[1], -1
        norm = alone.view(shape).norm(dim=(0, 2) if self.has_input_magnitudes else 2, keepdim=True)
        total.view(shape).mul_((self.magnitude.to(norm) / norm).masked_fill_(norm == 0, 1))

    def _add(self, total: Tensor, tensors: list[Tensor], strength: float) -> None:
        if strength:
            total.add_(self._matrix(tensors), alpha=strength)

    def _matrix(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0]


class LowRank(Delta):
    """LoRA. Its tensors are the factors `up` and `down`."""

    def _add(self, total: Tensor, tensors: list[Tensor], strength: float) -> None:
        if strength:
            total.addmm_(*tensors, alpha=strength)


class Hadamard(Delta):
    """LoHa: the elementwise product of two LoRAs."""

    by_output = (0, 2)

    def _matrix(self, tensors: list[Tensor]) -> Tensor:
        return (tensors[0] @ tensors[1]).mul_(tensors[2] @ tensors[3])


class Kronecker(Delta):
    """LoKr. Its tensors are the indices of the product's rows that it uses, and the two factors."""

    def _matrix(self, tensors: list[Tensor]) -> Tensor:
        rows, left, right = tensors
        return (left[rows // len(right), :, None] * right[rows % len(right), None, :]).flatten(1)


class Replacement(Delta):
    """The norm weights of FLUX's Control LoRAs. As in diffusers, the scale does not apply to them."""

    def _add(self, total: Tensor, tensors: list[Tensor], strength: float) -> None:
        total.copy_(tensors[0])
