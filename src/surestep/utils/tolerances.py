"""The comparison that every first-use check makes, and how much difference each allows."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from surestep.utils.metrics import distance

# An op may be off by a few roundings of its dtype, and 8 bits by two independent ones. A block or a model may
# be off by several times that, which is still far below what a wrong formula does. fp32 leaves room for TF32,
# and fp64 for the layers that round to fp32 whatever they are given.
TOLERANCES = {
    "op": {
        torch.float8_e4m3fn: 8e-2,
        torch.int8: 1.6e-2,
        torch.bfloat16: 1.6e-2,
        torch.float16: 2e-3,
        torch.float32: 2e-3,
    },
    "block": {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 5e-3, torch.float64: 1e-5},
}


def tolerance(level: Literal["op", "block"], *dtypes: torch.dtype) -> float:
    """That of the coarsest dtype."""
    table = TOLERANCES[level]
    return max(table.get(dtype, table[torch.float32]) for dtype in dtypes)


def excess_distance(
    results: Iterable[Tensor], references: Iterable[Tensor], allowed: float | None = None
) -> float | None:
    """The first distance that is too large, or NaN. By default each result is held to a block's tolerance."""
    for result, reference in zip(results, references, strict=True):
        if not torch.equal(result, reference):
            apart = distance(result, reference)
            if not apart <= (allowed or tolerance("block", result.dtype)):
                return apart
    return None
