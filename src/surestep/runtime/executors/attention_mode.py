"""Send the attention of a model without rewrites to the 8-bit op. torch.compile traces through this."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surestep.ops import traced
from surestep.ops.quantized_attention import is_long


class AttentionByOp(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and (mixed := _attend(*args, **kwargs)) is not None:
            return mixed
        return function(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if attn_mask is not None or dropout_p or is_causal or query.dim() != 4 or key.shape != value.shape:
        return None
    samples, heads, queries, head_dim = query.shape
    if key.shape[:2] != (samples, heads) or not is_long(queries, key.shape[2], head_dim):
        return None
    if scale is not None:
        query = query * (scale * head_dim**0.5)
    q, k, v = (tokens.transpose(1, 2).flatten(2) for tokens in (query, key, value))
    return traced.attention(q, k, v, heads).unflatten(2, (heads, head_dim)).transpose(1, 2)
