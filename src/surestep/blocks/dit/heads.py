"""Queries, keys and values, for attention that does more with them than `attention.attend` does."""

from typing import Any

from torch import Tensor

from surestep import ops
from surestep.blocks.call import Call
from surestep.blocks.dit import attention
from surestep.blocks.dit.attention import Stream
from surestep.blocks.projections import joint_layers


def project(call: Call, attn: Any, *streams: Stream) -> tuple[Tensor, ...]:
    """Normalized and rotated, in one new buffer. For a layer with `head_dim` and `fused_projections`."""
    groups = [(joint_layers(attn, each.is_added, attn.fused_projections), each.x) for each in streams]
    joint = attention.project(call, groups)
    places = joint.split_with_sizes([each.x.shape[1] for each in streams], 1)
    for place, stream in zip(places, streams, strict=True):
        normalize(call, attn, place, stream.rope, stream.is_added)
    return joint.chunk(3, 2)


def normalize(call: Call, attn: Any, qkv: Tensor, rope: ops.Rope | None, is_added: bool = False) -> None:
    """The queries and keys among q, k and v side by side, in place."""
    norms = (attn.norm_added_q, attn.norm_added_k) if is_added else (attn.norm_q, attn.norm_k)
    for tokens, norm in zip(qkv.chunk(3, 2), norms, strict=False):
        ops.head_norm(tokens, attn.head_dim, attention.settings_of(call, norm), rope)
