"""The blocks of FLUX.2 dev and klein, with klein's KV cache of reference images."""

import re
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import projections
from surestep.blocks.call import Call, Example, Noise, Rewrite
from surestep.blocks.dit import attention, heads, layers
from surestep.blocks.layers import linear
from surestep.models.flux import joint_streams
from surestep.models.spec import TokenPlan, diffusion_transformer
from surestep.utils.arguments import tensors_in

_DOUBLE_PROCESSORS: tuple[type, ...] = (source.Flux2AttnProcessor,)
_SINGLE_PROCESSORS: tuple[type, ...] = (source.Flux2ParallelSelfAttnProcessor,)
_CACHE_ARGUMENTS: dict[type, tuple[str, ...]] = {}
if hasattr(source, "Flux2KVAttnProcessor"):  # From diffusers 0.38 on.
    _DOUBLE_PROCESSORS += (source.Flux2KVAttnProcessor,)
    _SINGLE_PROCESSORS += (source.Flux2KVParallelSelfAttnProcessor,)
    _names = "kv_cache", "kv_cache_mode", "num_ref_tokens"
    _CACHE_ARGUMENTS[source.Flux2KVAttnProcessor] = _names
    _CACHE_ARGUMENTS[source.Flux2KVParallelSelfAttnProcessor] = (*_names, "num_txt_tokens")
# In diffusers 0.36, the model splits the modulation into its terms, and the blocks take other names.
_COMES_SPLIT = not hasattr(source.Flux2Modulation, "split")
_QUANTIZED_LAYERS = re.compile(r"attn\.(to|add)_\w+(\.0)?|ff\w*\.linear_(in|out)")
_SLICES = 16


def _double(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, attn, extras = hidden_states, encoder_hidden_states, block.attn, joint_attention_kwargs or {}
    _keep_cache_out_of_graphs(call, extras)
    norm, text_norm, last_norm, last_text_norm = (
        layers.plain_norm(call, each)
        for each in (block.norm1, block.norm1_context, block.norm2, block.norm2_context)
    )
    shift, scale, *terms = _terms(temb_mod_img, 6)
    text_shift, text_scale, *text_terms = _terms(temb_mod_txt, 6)
    unknown = _unknown_extras(attn, extras)
    is_ours = attention.understands(call, attn, source.Flux2Attention, _DOUBLE_PROCESSORS, unknown)
    out_format = attention.input_format(call, attn, with_added=True) if is_ours else None
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    _, hidden_text = ops.adaptive_norm(text, text_norm, text_scale, text_shift, out_format=out_format)
    if is_ours:
        words, streams = text.shape[1], joint_streams(hidden_text, hidden, image_rotary_emb)
        mixed = _mix(call, attn, heads.project(call, attn, *streams), words, extras)
        text_update = linear(call, attn.to_add_out, mixed[:, :words])
        update = linear(call, attn.to_out[0], mixed[:, words:])
        del mixed, streams
    else:
        update, text_update = attn(
            hidden_states=hidden,
            encoder_hidden_states=hidden_text,
            image_rotary_emb=image_rotary_emb,
            **extras,
        )
    del hidden
    x = _add_feed_forward(call, last_norm, block.ff, x, update, terms)
    text = _add_feed_forward(call, last_text_norm, block.ff_context, text, text_update, text_terms)
    return layers.clipped(text), x


def _single(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    x, attn, extras = hidden_states, block.attn, joint_attention_kwargs or {}
    _keep_cache_out_of_graphs(call, extras)
    norm = layers.plain_norm(call, block.norm)
    if encoder_hidden_states is not None:  # diffusers' own model has joined them already.
        x, text_seq_len = torch.cat([encoder_hidden_states, x], 1), encoder_hidden_states.shape[1]
    shift, scale, gate = _terms(temb_mod, 3)
    unknown = _unknown_extras(attn, extras)
    is_ours = attention.understands(
        call, attn, source.Flux2ParallelSelfAttention, _SINGLE_PROCESSORS, unknown
    )
    out_format = call.input_format(attn.to_qkv_mlp_proj) if is_ours else None
    _, hidden = ops.adaptive_norm(x, norm, scale, shift, out_format=out_format)
    if is_ours:
        update = _attend_beside_mlp(call, attn, hidden, image_rotary_emb, extras)
    else:
        update = attn(hidden_states=hidden, image_rotary_emb=image_rotary_emb, **extras)
    x = layers.clipped(ops.gated_sum(x, update, gate))
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def _with_older_names(rewrite: Callable[..., Any]) -> Callable[..., Any]:
    def run(call: Call, block: Any, *args: Any, **kwargs: Any) -> Any:
        named = {name.replace("temb_mod_params", "temb_mod"): value for name, value in kwargs.items()}
        return rewrite(call, block, *args, **named)

    return run if _COMES_SPLIT else rewrite


def _terms(modulation: Any, count: int) -> tuple[Tensor, ...]:
    """The step that fills a KV cache has them for each token, since references have their own timestep."""
    if _COMES_SPLIT:
        return tuple(tensors_in(modulation))
    return (modulation[:, None] if modulation.dim() == 2 else modulation).chunk(count, 2)


def _attend_beside_mlp(call: Call, attn: Any, x: Tensor, rope: Any, extras: dict[str, Any]) -> Tensor:
    joint = attention.project(call, [([attn.to_qkv_mlp_proj], x)])
    # By proportion, since tensor parallelism leaves each process some of the channels.
    width = (
        joint.shape[2] * attn.inner_dim // (3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    )
    qkv, wide = joint.tensor_split([3 * width], 2)
    if joint.shape[2] % width:  # The kernels count strides in whole rows.
        qkv = qkv.clone(memory_format=torch.contiguous_format)
    heads.normalize(call, attn, qkv, rope)
    mixed = _mix(call, attn, qkv.chunk(3, 2), extras.get("num_txt_tokens", 0), extras)
    if not _owns_swiglu(call, attn.mlp_act_fn):
        return linear(call, attn.to_out, torch.cat([mixed, attn.mlp_act_fn(wide)], 2))
    gate, value = wide.chunk(2, 2)
    if call.owns(attn.to_out, nn.Linear) and not call.input_format(attn.to_out):
        return layers.through_swiglu(call, attn.to_out, gate, value, beside=mixed, overwrite=True)
    # LoRAs and FP8 need one input. SwiGLU writes its part in place, so only attention's is copied.
    both = mixed.new_empty((*mixed.shape[:2], width + gate.shape[2]))
    both[..., :width] = mixed
    ops.swiglu(gate, value, both[..., width:])
    del joint, qkv, wide, gate, value, mixed
    return linear(call, attn.to_out, both)


def _mix(call: Call, attn: Any, qkv: tuple[Tensor, ...], words: int, extras: dict[str, Any]) -> Tensor:
    """To fill a KV cache, the references' tokens follow the text's and attend only to each other."""
    q, k, v = qkv
    mode, cache, count = extras.get("kv_cache_mode"), extras.get("kv_cache"), extras.get("num_ref_tokens", 0)
    if mode == "cached" and cache is not None:
        k, v = (torch.cat([own, kept.flatten(2)], 1) for own, kept in zip((k, v), cache.get(), strict=True))
        return attention.mix(call, attn, q, k, v)
    if mode != "extract" or count <= 0:
        return attention.mix(call, attn, q, k, v, is_shared=True)
    references = [tokens[:, words : words + count] for tokens in qkv]
    if cache is not None:
        cache.store(*(tokens.unflatten(2, (-1, attn.head_dim)).clone() for tokens in references[1:]))
    others = attention.mix(call, attn, torch.cat([q[:, :words], q[:, words + count :]], 1), k, v)
    return torch.cat([others[:, :words], attention.mix(call, attn, *references), others[:, words:]], 1)


def _keep_cache_out_of_graphs(call: Call, extras: dict[str, Any]) -> None:
    """A replay would hand out the captured call's cache again, which its pipeline has cleared."""
    if extras.get("kv_cache") is not None:
        call.why_no_graph = "it fills or reads a KV cache"


def _unknown_extras(attn: Any, extras: dict[str, Any]) -> list[str]:
    known = _CACHE_ARGUMENTS.get(type(getattr(attn, "processor", None)), ())
    return [name for name in extras if name not in known]


def _owns_swiglu(call: Call, activation: Any) -> bool:
    return call.owns(activation, source.Flux2SwiGLU) and call.owns(activation.gate_fn, nn.SiLU)


def _add_feed_forward(call: Call, norm: ops.Norm, ff: Any, x: Tensor, update: Tensor, terms: Any) -> Tensor:
    """As `layers.add_feed_forward`, with SwiGLU."""
    gate, shift, scale, last_gate = terms
    is_ours = call.owns(ff, source.Flux2FeedForward) and _owns_swiglu(call, ff.act_fn)
    out_format = call.input_format(ff.linear_in) if is_ours else None
    x, hidden = ops.adaptive_norm(x, norm, scale, shift, update, gate, out_format=out_format)

    def run(rows: Tensor) -> Tensor:
        if not is_ours:
            return ff(rows)
        gate, value = linear(call, ff.linear_in, rows).chunk(2, 2)
        return layers.through_swiglu(call, ff.linear_out, gate, value)

    update = (
        torch.cat([run(rows) for rows in hidden.chunk(_SLICES, 1)], 1) if call.slice_elements else run(hidden)
    )
    return ops.gated_sum(x, update, last_gate)


def _example(block: Any) -> Example:
    count, width = block.attn.heads, block.attn.head_dim
    channels, is_single = count * width, isinstance(block, source.Flux2SingleTransformerBlock)
    inputs: dict[str, Any] = {"image_rotary_emb": (Noise((37, width)),) * 2}
    terms = (Noise((2, 1, channels)),) * 3
    if is_single:
        inputs |= {"hidden_states": Noise((2, 37, channels)), "encoder_hidden_states": None}
        inputs |= {"temb_mod_params": terms} if _COMES_SPLIT else {"temb_mod": Noise((2, 3 * channels))}
    else:
        inputs |= {
            "hidden_states": Noise((2, 30, channels)),
            "encoder_hidden_states": Noise((2, 7, channels)),
        }
        if _COMES_SPLIT:
            inputs |= dict.fromkeys(("temb_mod_params_img", "temb_mod_params_txt"), (terms, terms))
        else:
            inputs |= dict.fromkeys(("temb_mod_img", "temb_mod_txt"), Noise((2, 6 * channels)))
    settings = {"dim": channels, "num_attention_heads": count, "attention_head_dim": width}
    return Example(
        settings | {"mlp_ratio": (block.attn if is_single else block).mlp_hidden_dim / channels}, inputs
    )


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="joint_attention_kwargs",
    rewrites={
        source.Flux2TransformerBlock: Rewrite(
            _with_older_names(_double), _example, quantizes=_QUANTIZED_LAYERS, packs=projections.groups_in
        ),
        source.Flux2SingleTransformerBlock: Rewrite(
            _with_older_names(_single), _example, quantizes=_QUANTIZED_LAYERS
        ),
    },
    processors=_DOUBLE_PROCESSORS + _SINGLE_PROCESSORS,
    parallel="sequence",
    token_plan=TokenPlan(refused=("kv_cache_mode",)),
)
