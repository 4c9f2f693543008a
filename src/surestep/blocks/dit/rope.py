"""RoPE tables as the models make them, in the form that `ops.head_norm` takes."""

import torch
from torch import Tensor

from surestep import ops
from surestep.blocks.call import Call


def from_complex(call: Call, rotations: Tensor) -> ops.Rope:
    """From one complex number for each pair of channels. All of a call's blocks share the result."""
    if (tables := call.recall("RoPE", rotations)) is None:
        both = torch.view_as_real(rotations).float().movedim(-1, 0).repeat_interleave(2, -1)
        tables = both[0], both[1]
        call.remember("RoPE", rotations, tables)
    return tables
