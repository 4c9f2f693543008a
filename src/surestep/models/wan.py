"""Wan's block. Its modulation is in fp32, and may differ from token to token."""

from types import ModuleType
from typing import Any

from diffusers.models.transformers import transformer_wan as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise
from surestep.blocks.dit import attention, layers
from surestep.blocks.layers import linear
from surestep.blocks.projections import joint_layers
from surestep.models.spec import diffusion_transformer
from surestep.utils.reasons import Reason

# The context ends with this many tokens of text. Any before them describe an image.
_WORDS = 512
# The context parallelism of diffusers 0.36 shards the context too.
_SHARDS_CONTEXT = "blocks.*" in source.WanTransformer3DModel._cp_plan


def run_block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
    *,
    family: ModuleType = source,
) -> Tensor:
    """`family` is the file of diffusers that defines the block's attention. Some have copies of their own."""
    first, middle, last = norms_of(call, block)
    table = call.parameter(block, "scale_shift_table") + (temb if temb.dim() == 4 else temb[:, None]).float()
    shift, scale, gate, *terms = table.unbind(2)

    is_ours = call.matmul_formats and _understands(call, block.attn1, family)
    out_format = attention.input_format(call, block.attn1) if is_ours else None
    x, hidden = ops.adaptive_norm(hidden_states, first, scale, shift, out_format=out_format)
    update = _attend_to_itself(call, block.attn1, hidden, rotary_emb, family)
    if middle is None:
        x = hidden = ops.gated_sum(x, update, gate)
    else:
        is_ours = call.matmul_formats and _understands_cross(call, block.attn2, family)
        out_format = call.input_format(block.attn2.to_q) if is_ours else None
        x, hidden = ops.adaptive_norm(x, middle, update=update, gate=gate, out_format=out_format)
    del update
    update = _attend_to_context(call, block.attn2, hidden, encoder_hidden_states, family)
    del hidden
    return layers.add_feed_forward(call, last, block.ffn, x, update, (None, *terms))


def norms_of(call: Call, block: Any) -> tuple[ops.Norm, ops.Norm | None, ops.Norm]:
    first, last = (layers.plain_norm(call, each) for each in (block.norm1, block.norm3))
    return first, None if call.owns(block.norm2, nn.Identity) else layers.plain_norm(call, block.norm2), last


def _attend_to_itself(call: Call, attn: Any, x: Tensor, tables: Any, family: ModuleType) -> Tensor:
    if not _understands(call, attn, family):
        return attn(x, None, None, tables)
    stream = attention.Stream(x, tables and _rope(call, *tables))
    return linear(call, attn.to_out[0], attention.attend(call, attn, stream))


def _attend_to_context(call: Call, attn: Any, x: Tensor, context: Tensor, family: ModuleType) -> Tensor:
    if not _understands_cross(call, attn, family):
        return attn(x, context, None, None)
    width = attn.inner_dim // attn.heads
    q = attention.project(call, [([attn.to_q], x)])
    ops.head_norm(q, width, attention.settings_of(call, attn.norm_q), None)

    def read(tokens: Tensor, norm: Any, is_added: bool) -> Tensor:
        projections = joint_layers(attn, is_added, attn.fused_projections)[-2:]
        k, v = attention.project(call, [(projections, tokens)]).chunk(2, 2)
        ops.head_norm(k, width, attention.settings_of(call, norm), None)
        return attention.mix(call, attn, q, k, v, is_shared=_SHARDS_CONTEXT)

    if attn.add_k_proj is None:
        mixed = read(context, attn.norm_k, False)
    else:
        cut = context.shape[1] - _WORDS
        mixed = read(context[:, cut:], attn.norm_k, False) + read(context[:, :cut], attn.norm_added_k, True)
    return linear(call, attn.to_out[0], mixed)


def _understands(call: Call, attn: Any, family: ModuleType) -> bool:
    return attention.understands(call, attn, family.WanAttention, (family.WanAttnProcessor,))


def _understands_cross(call: Call, attn: Any, family: ModuleType) -> bool:
    """diffusers 0.36 builds VACE's as self-attention, which shows once its projections are fused."""
    if not _understands(call, attn, family):
        return False
    if attn.fused_projections and not attn.is_cross_attention:
        call.fallbacks[attn] = Reason("has the fused projections of self-attention")
        return False
    return True


def _rope(call: Call, cosines: Tensor, sines: Tensor) -> ops.Rope:
    """Wan reads one cosine and one sine for each pair of channels."""

    def spread(table: Tensor, start: int) -> Tensor:
        if (both := call.recall(f"pairs from {start}", table)) is None:
            both = table.flatten(0, 2)[:, start::2].float().repeat_interleave(2, 1)
            call.remember(f"pairs from {start}", table, both)
        return both

    return spread(cosines, 0), spread(sines, 1)


def example(block: Any) -> Example:
    heads, channels = block.attn1.heads, block.attn1.inner_dim
    sees_images = block.attn2.add_k_proj is not None
    settings = {
        "dim": channels,
        "ffn_dim": 64,
        "num_heads": heads,
        "cross_attn_norm": True,
        "added_kv_proj_dim": channels if sees_images else None,
    }
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "encoder_hidden_states": Noise((2, 7 + _WORDS * sees_images, channels)),
        "temb": Noise((2, 6, channels)),
        "rotary_emb": (Noise((1, 30, 1, channels // heads)),) * 2,
    }
    return Example(settings, inputs)


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="attention_kwargs",
    rewrites={source.WanTransformerBlock: layers.block_rewrite(run_block, example)},
    processors=(source.WanAttnProcessor,),
    parallel="sequence",
)
