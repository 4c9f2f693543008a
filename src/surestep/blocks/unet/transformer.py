"""The transformer over an image's positions, as in Stable Diffusion."""

from typing import Any

from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor

from surestep import ops
from surestep.blocks import layers
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.unet import attention
from surestep.blocks.unet.feed_forward import add_feed_forward
from surestep.ops import FeatureMap
from surestep.utils.reasons import Reason


def _block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Tensor | None = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    class_labels: Tensor | None = None,
    added_cond_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    extras = cross_attention_kwargs or {}
    if block.norm_type != "layer_norm" or block.pos_embed is not None or hidden_states.dim() != 3:
        raise NotUnderstoodError("has adaptive norms or position embeddings")
    if "gligen" in extras:
        raise NotUnderstoodError("was given GLIGEN boxes")

    def is_ours(attn: Any, context: Any, mask: Tensor | None) -> bool:
        if attn in call.capturable:
            return False
        if mask is not None or extras:
            call.fallbacks[attn] = Reason(
                "was given a mask" if mask is not None else f"was given {', '.join(extras)}"
            )
            return False
        return attention.understands(call, attn, context)

    def attend(norm: Any, attn: Any, context: Any, mask: Tensor | None, *terms: Any) -> tuple[Any, ...]:
        """The sum of `terms`, then the layer's output and the bias still to add."""
        if not is_ours(attn, context, mask):
            x, hidden = layers.layer_norm(call, norm, *terms)
            return x, attention.call_layer(call, attn, hidden, context, mask, extras), None
        x, hidden = layers.layer_norm(
            call, norm, *terms, out_format=attention.input_format(call, attn, context)
        )
        return x, *attention.attend(call, attn, hidden, context)

    context = encoder_hidden_states
    first_context = context if block.only_cross_attention else None
    x, update, bias = attend(block.norm1, block.attn1, first_context, attention_mask, hidden_states)
    cross = block.attn2
    if cross is not None:
        if attention.is_one_key(call, cross, block.norm2, context) and is_ours(
            cross, context, encoder_attention_mask
        ):
            bias = ops.add_biases(bias, attention.attend_to_one_key(call, cross, context))
        else:
            x, update, bias = attend(block.norm2, cross, context, encoder_attention_mask, x, update, bias)
    return add_feed_forward(call, block, block.norm3, block.ff, x, update, bias)


def _model(
    call: Call,
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    timestep: Tensor | None = None,
    added_cond_kwargs: dict[str, Any] | None = None,
    class_labels: Tensor | None = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    return_dict: bool = True,
) -> Any:
    if not model.is_input_continuous:
        raise NotUnderstoodError("takes patches or indices")
    # A UNet has already made its masks additive.
    if any(mask is not None and mask.dim() == 2 for mask in (attention_mask, encoder_attention_mask)):
        raise NotUnderstoodError("was given a mask of ones and zeros")
    x = call.feature_map(hidden_states)
    tokens = to_tokens(call, model, x)
    for block in model.transformer_blocks:
        tokens = block(
            tokens,
            attention_mask=attention_mask,
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=encoder_attention_mask,
            timestep=timestep,
            cross_attention_kwargs=cross_attention_kwargs,
            class_labels=class_labels,
        )
    out = from_tokens(call, model, tokens, x)
    return Transformer2DModelOutput(sample=out) if return_dict else (out,)


def to_tokens(call: Call, model: Any, x: FeatureMap) -> Tensor:
    """A transformer's norm and first projection."""
    return layers.pointwise(call, model.proj_in, layers.group_norm(call, model.norm, x)).flatten(1, 2)


def from_tokens(call: Call, model: Any, tokens: Tensor, x: FeatureMap) -> Tensor:
    """A transformer's last projection, added to its input `x`."""
    update, bias = layers.pointwise_apart(call, model.proj_out, tokens.unflatten(1, x.values.shape[1:3]))
    return call.hand_on(ops.finish(update, bias, x.values))


def _block_example(block: Any) -> Example:
    settings = {
        "dim": block.dim,
        "num_attention_heads": block.num_attention_heads,
        "attention_head_dim": block.attention_head_dim,
        "cross_attention_dim": 32,
    }
    return Example(
        settings, {"hidden_states": Noise((2, 30, block.dim)), "encoder_hidden_states": Noise((2, 7, 32))}
    )


def _model_example(model: Any) -> Example:
    config = model.config
    names = ("num_attention_heads", "attention_head_dim", "norm_num_groups", "use_linear_projection")
    channels = config.num_attention_heads * config.attention_head_dim
    # No layers: each has an example of its own.
    settings = {name: config[name] for name in names} | {"in_channels": channels, "num_layers": 0}
    return Example(settings, {"hidden_states": Noise((2, channels, 5, 6)), "return_dict": False})


REWRITES = {
    BasicTransformerBlock: Rewrite(
        _block, _block_example, quantizes=attention.QUANTIZED_LAYERS, packs=attention.packs
    ),
    Transformer2DModel: Rewrite(_model, _model_example),
}
