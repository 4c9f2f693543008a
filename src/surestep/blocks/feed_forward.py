"""A transformer block's feed-forward, with its norm and its residual."""

from typing import Any

from diffusers.models.activations import GEGLU
from diffusers.models.attention import FeedForward, _chunked_feed_forward
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call

_MOST_CHUNKS = 16


def add_feed_forward(
    call: Call, block: Any, norm: nn.Module, ff: Any, x: Tensor, update: Tensor | None, bias: Tensor | None
) -> Tensor:
    """With `total = x + update + bias`, return `total + ff(norm(total))` in a new tensor."""
    if not _is_usual(call, ff):
        total, hidden = layers.layer_norm(call, norm, x, update, bias)
        if block._chunk_size is None:
            return total + ff(hidden)
        return total + _chunked_feed_forward(ff, hidden, block._chunk_dim, block._chunk_size)

    projection, last = ff.net[0].proj, ff.net[2]
    # The norm's pass adds the last layer's bias, and that layer's product adds the residual.
    in_product = call.owns(last, nn.Linear) and last.bias is not None
    total, hidden = layers.layer_norm(call, norm, x, update, bias, last.bias if in_product else None)
    if not in_product:
        return total + last(_gated(call, projection, hidden))
    # Rows are independent, so any split saves the memory that `enable_forward_chunking` asks to save.
    chunks = 1 if block._chunk_size is None else _MOST_CHUNKS
    for rows, sums in zip(
        hidden.flatten(0, 1).chunk(chunks), total.view(-1, x.shape[2]).chunk(chunks), strict=True
    ):
        sums.addmm_(_gated(call, projection, rows), last.weight.T)
    return total


def _gated(call: Call, projection: Any, x: Tensor) -> Tensor:
    if call.owns(projection, nn.Linear):
        return ops.geglu(x, projection.weight, projection.bias)
    return ops.gate(projection(x))


def _is_usual(call: Call, ff: Any) -> bool:
    if not call.owns(ff, FeedForward) or len(ff.net) != 3:
        return False
    activation, dropout, _ = ff.net
    if activation not in call.foreign and type(activation) is not GEGLU:
        call.fallbacks[ff] = f"has the activation {type(activation).__name__}"
    return call.owns(activation, GEGLU) and call.owns(dropout, nn.Dropout)
