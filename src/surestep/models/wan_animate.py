"""Wan Animate: copies of Wan's blocks, and adapters in which each frame attends to its face's motion."""

import re
from functools import partial
from typing import Any

from diffusers.models.transformers import transformer_wan_animate as source
from torch import Tensor

from surestep import ops
from surestep.blocks import projections
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite, refuse_extras
from surestep.blocks.dit import attention, layers
from surestep.blocks.dit.backends import is_native
from surestep.blocks.layers import linear
from surestep.models import wan
from surestep.models.spec import TokenPlan, diffusion_transformer
from surestep.utils.reasons import has_processor


def _face_adapter(
    call: Call,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    refuse_extras((), kwargs)
    _require_usual(call, attn, attention_mask)
    norm, face_norm = (layers.plain_norm(call, each) for each in (attn.pre_norm_q, attn.pre_norm_kv))
    q_norm, k_norm = (layers.plain_rms_norm(call, each) for each in (attn.norm_q, attn.norm_k))
    if q_norm.gamma is None or k_norm.gamma is None:
        raise NotUnderstoodError("has an RMSNorm without a weight")
    frames, width = encoder_hidden_states.shape[1], attn.inner_dim // attn.heads

    _, hidden = ops.adaptive_norm(hidden_states, norm, out_format=call.input_format(attn.to_q))
    q = attention.project(call, [([attn.to_q], hidden)])
    del hidden
    _, face = ops.adaptive_norm(encoder_hidden_states.flatten(1, 2), face_norm)
    joint = attention.project(call, [(projections.joint_layers(attn, False, attn.fused_projections), face)])
    # Each frame becomes a sample of its own.
    q, joint = (tokens.unflatten(1, (frames, -1)).flatten(0, 1) for tokens in (q, joint))
    k, v = joint.chunk(2, 2)
    ops.head_norm(q, width, q_norm, None)
    ops.head_norm(k, width, k_norm, None)
    if is_native(attn):
        mixed = ops.attention(q, k, v, attn.heads, few_keys=True)
    else:
        mixed = attention.mix(call, attn, q, k, v, is_shared=True)
    del q
    return linear(call, attn.to_out, mixed.reshape(*hidden_states.shape[:2], -1))


def _require_usual(call: Call, attn: Any, mask: Tensor | None) -> None:
    if attn in call.opaque:
        raise NotUnderstoodError(call.opaque[attn])
    if type(attn.processor) is not source.WanAnimateFaceBlockAttnProcessor:
        raise NotUnderstoodError(has_processor(attn.processor))
    if mask is not None:
        raise NotUnderstoodError("was given a mask")
    if not attn.is_cross_attention or attn.kv_inner_dim != attn.inner_dim:
        raise NotUnderstoodError("has unusual keys")


def _face_example(attn: Any) -> Example:
    channels, width = attn.inner_dim, attn.inner_dim // attn.heads
    settings = {"dim": channels, "heads": attn.heads, "dim_head": width, "cross_attention_dim_head": width}
    inputs = {"hidden_states": Noise((2, 30, channels)), "encoder_hidden_states": Noise((2, 3, 5, channels))}
    return Example(settings, inputs)


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="attention_kwargs",
    rewrites={
        source.WanTransformerBlock: layers.block_rewrite(partial(wan.run_block, family=source), wan.example),
        source.WanAnimateFaceBlockCrossAttention: Rewrite(
            _face_adapter, _face_example, quantizes=re.compile("to_q|to_out"), packs=projections.groups_in
        ),
    },
    processors=(source.WanAttnProcessor, source.WanAnimateFaceBlockAttnProcessor),
    # The motion encoder's QR decomposition runs in cuSOLVER, which may wait for the GPU.
    graph_limit=None,
    parallel="sequence",
    token_plan=TokenPlan(
        {r"blocks\.0": {"hidden_states": 1}, r"blocks\.\d+": {"rotary_emb": 1}},
        output="proj_out",
        local=r".*\.attn2|face_adapter\.\d+",
        unsharded=r"face_adapter\.\d+",  # It tells a token's frame from its position.
    ),
)
