"""Attention with a mask, such as that of a padded prompt."""

import torch.nn.functional as F
from torch import Tensor


def masked_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor) -> Tensor:
    """`mask` is as PyTorch's attention takes it: boolean or additive, over [samples, heads, queries, keys].

    Leave an axis at length one where the mask allows that. A full one is read once for every head.
    """
    if mask.dim() != 4:
        raise ValueError(f"masked_attention needs a mask with 4 dimensions, got {list(mask.shape)}")
    q, k, v = (tokens.unflatten(2, (heads, -1)).transpose(1, 2) for tokens in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
