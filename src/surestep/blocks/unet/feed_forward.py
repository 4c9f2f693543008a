"""A transformer block's feed-forward, with its norm and its residual."""

from typing import Any

from diffusers.models.activations import GEGLU
from diffusers.models.attention import FeedForward, _chunked_feed_forward
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call
from surestep.utils.reasons import Reason

_CHUNKS = 16


def add_feed_forward(
    call: Call, block: Any, norm: nn.Module, ff: Any, x: Tensor, update: Tensor | None, bias: Tensor | None
) -> Tensor:
    """With `total = x + update + bias`, return `total + ff(norm(total))` in a new tensor."""
    linears = _usual_layers(call, ff)
    if linears is None:
        total, hidden = layers.layer_norm(call, norm, x, update, bias)
        if block._chunk_size is None:
            return total + ff(hidden)
        return total + _chunked_feed_forward(ff, hidden, block._chunk_dim, block._chunk_size)

    projection, last = linears
    # The norm's pass adds the last layer's bias, and that layer's matmul adds the residual.
    first, second = call.weights(projection, nn.Linear), call.weights(last, nn.Linear)
    weight, last_bias = second if first and second else (None, None)
    out_format = call.input_format(projection)
    total, hidden = layers.layer_norm(call, norm, x, update, bias, last_bias, out_format=out_format)
    if first is None or weight is None or last_bias is None:
        return total + last(ops.gate(layers.linear(call, projection, hidden)))
    slices: Any = [(hidden.flatten(0, 1), total.view(-1, x.shape[2]))]
    if block._chunk_size is not None or call.slice_elements:
        # Rows are independent, so any split saves the memory that `enable_forward_chunking` asks to save.
        slices = zip(*(rows.chunk(_CHUNKS) for rows in slices[0]), strict=True)
    for rows, sums in slices:
        ops.add_linear(sums, ops.geglu(rows, *first), weight)
    return total


def _usual_layers(call: Call, ff: Any) -> tuple[Any, Any] | None:
    """The two linear layers, if nothing but GEGLU lies between them."""
    net = tuple(ff.net) if call.owns(ff, FeedForward) else ()
    if len(net) != 3:
        return None
    activation, dropout, last = net
    if activation not in call.opaque and type(activation) is not GEGLU:
        call.fallbacks[ff] = Reason(f"has the activation {type(activation).__name__}")
    return (
        (activation.proj, last) if call.owns(activation, GEGLU) and call.owns(dropout, nn.Dropout) else None
    )
