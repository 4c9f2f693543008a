"""Move a weight's exact values to the host, and quantize them on their device."""

import torch
from torch import Tensor

from surestep.ops import Quantized
from surestep.ops.quantizing import quantize_into

# Bounds the pinned buffer and the fp32 temporaries, which for one of FLUX.2's weights would take 2.5 GiB.
_PIECE_ELEMENTS = 2**25
# The allocator keeps smaller tensors in segments of their own.
_SMALL_ELEMENTS = 2**20


def to_host(values: Tensor) -> Tensor:
    """Contiguous, and a copy unless they are on the host already.

    Touching new pages takes most of the time. CUDA's copy does that on one thread, and PyTorch's on all.
    """
    if values.is_cuda and values.numel() > _SMALL_ELEMENTS:
        try:
            pinned = torch.empty(_PIECE_ELEMENTS, dtype=values.dtype, device="cpu", pin_memory=True)
        except RuntimeError:
            pass
        else:
            return copy_through(pinned, values)
    return values.to("cpu", copy=values.is_inference()).contiguous()


def copy_through(buffer: Tensor, values: Tensor) -> Tensor:
    out = torch.empty(values.shape, dtype=values.dtype, device="cpu")
    for place, piece in zip(
        out.view(-1).split(len(buffer)), values.flatten().split(len(buffer)), strict=True
    ):
        place.copy_(buffer[: len(piece)].copy_(piece))
    return out


def release_cache_for(values: Tensor, device: torch.device) -> None:
    """In part of a freed 16-bit weight's segment, an 8-bit weight would keep all of that reserved."""
    if device.type == "cuda" and values.numel() > _SMALL_ELEMENTS:
        torch.cuda.empty_cache()


def quantize_weight(out: Quantized, values: Tensor) -> None:
    """`values` may be on another device. A filter's channels come last."""
    rows = max(1, _PIECE_ELEMENTS // max(1, out.shape[1]))
    for start in range(0, len(values), rows):
        piece = values[start : start + rows].to(out.values.device)
        quantize_into(out[start : start + rows], piece.movedim(1, -1).flatten(1))
