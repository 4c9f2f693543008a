"""The blend of a video transformer's spatial and temporal results."""

import torch
from torch import Tensor

from surestep.ops.backend import has_kernels, kernels, shape_error
from surestep.ops.forms import TOKENS
from surestep.ops.op import op


def blend(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    """`x + (other - x) × share` for tokens, with a share for each sample. It may overwrite `other`."""
    if other.shape != x.shape:
        raise shape_error("blend", "other", other, x.shape)
    if share.shape != x.shape[:1]:
        raise shape_error("blend", "share", share, x.shape[:1])
    return _blend(x, other, share.to(x.dtype))


@op(x=TOKENS, other=TOKENS, share=TOKENS[:1])
def _blend(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    return torch.lerp(x, other, share.view(-1, 1, 1))


@_blend.implementation("the kernel for a blend", has_kernels)
def _triton_blend(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    return kernels().blend.blend(x.contiguous(), other.contiguous(), share.contiguous())
