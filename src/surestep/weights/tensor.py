"""A weight that its device holds only in 8 bits, while its exact values wait in the host's memory.

Only matmuls take the rounded values. A convolution's 8-bit form has a row for each filter, with the
channels last.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from surestep.ops import Format, Quantized
from surestep.weights import transfer
from surestep.weights.host import HostValues, HostWeight

_serials = count()


class Stored(HostValues):
    def __init__(
        self, values: Tensor, device: torch.device, weight_format: Format, is_offloaded: bool = False
    ) -> None:
        self.device, self.format, self.is_offloaded = device, weight_format, is_offloaded
        # In host RAM too if it is offloaded. Then `on_gpu` is its copy while its block runs.
        self._quantized: Any = None
        self.on_gpu: Quantized | None = None
        self._roundings = 0
        self.assign(values)

    def assign(self, values: Tensor) -> None:
        """Into the same 8-bit buffers, which a graph may be reading."""
        self._seen = -1  # First, so that no interrupt leaves an old 8-bit form in use.
        with torch.inference_mode(False), torch.no_grad():
            self.original = transfer.to_host(values.detach())
        # A model that only waits on the host needs no 8-bit form.
        if self.device.type != "cpu" and not self.is_offloaded:
            self._round(values)

    def like(self, values: Tensor, device: torch.device) -> "Stored":
        return Stored(values, device, self.format, self.is_offloaded)

    def offloaded_from(self, device: torch.device) -> "Stored":
        return Stored(self.original, device, self.format, is_offloaded=True)

    @property
    def quantized(self) -> Quantized:
        if self._seen != self.original._version:  # A `state_dict` hands the original out.
            self._serial = next(_serials)  # A replay may just have read the old numbers.
            self._round(self.original)
        if not self.is_offloaded:
            return self._quantized
        if self.on_gpu is not None:
            return self.on_gpu
        own = self._quantized
        return Quantized(own.values.to(self.device), own.scales.to(self.device), own.dtype)

    def version(self) -> int:
        """Bring the quantized form up to date, and count how often it has changed."""
        if self._seen != self.original._version:
            self._round(self.original)
        return self._roundings

    @property
    def identity(self) -> tuple[int, ...]:
        """Changes whenever a graph would go on reading the wrong numbers."""
        return -1 if self._quantized is None else self._serial, self._seen, self.original._version

    def move_into(self, place: Quantized) -> None:
        self._serial, self._quantized = next(_serials), place

    def quantize_into(self, place: Quantized) -> None:
        self._seen = -1
        self.move_into(place)
        self._round(self.original)

    def for_matmul(self) -> Tensor:
        shape = self.original.movedim(1, -1).shape
        return self.quantized.dequantize().view(shape).movedim(-1, 1).contiguous()

    def empty_form(self, device: torch.device | str) -> Quantized:
        rows = len(self.original)
        like = self.original.new_empty(0, device=device)
        return Quantized.empty((rows, self.original.numel() // rows), like, self.format)

    def _round(self, values: Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if self._quantized is None:
                device = self.original.device if self.is_offloaded else self.device
                transfer.release_cache_for(values, device)
                self.move_into(self.empty_form(device))
            rounded = self.empty_form(self.device) if self.is_offloaded else self._quantized
            transfer.quantize_weight(rounded, values)
            if self.is_offloaded:
                self._quantized.values.copy_(rounded.values)
                self._quantized.scales.copy_(rounded.scales)
        self.on_gpu = None
        self._roundings += 1
        self._seen = self.original._version


class QuantizedWeight(HostWeight):
    stored: Stored

    def __repr__(self) -> str:  # type: ignore[override]
        return f"stored in {self.stored.format.name}: {self.detach().clone()!r}"


def join(weights: Sequence[QuantizedWeight]) -> None:
    """Lay their 8-bit forms end to end, so that one matmul serves them all."""
    parts = [weight.stored.quantized for weight in weights]
    if joined(parts) is None and len({part.format for part in parts}) == 1:
        values = torch.cat([part.values.view(torch.uint8) for part in parts])
        whole = Quantized(
            values.view(parts[0].values.dtype), torch.cat([part.scales for part in parts]), parts[0].dtype
        )
        for weight, place in zip(weights, whole.chunk(len(parts)), strict=True):
            weight.stored.move_into(place)


def joined(parts: Sequence[Quantized]) -> Quantized | None:
    first, rows = parts[0], len(parts[0])
    scales = first.scales._base
    if scales is None or len(scales) != rows * len(parts):
        return None
    for index, part in enumerate(parts):
        if part.scales._base is not scales or part.scales.storage_offset() != index * rows:
            return None
    depth = first.shape[1]
    return Quantized(first.values.as_strided((len(scales), depth), (depth, 1)), scales, first.dtype)
