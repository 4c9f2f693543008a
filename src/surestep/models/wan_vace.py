"""Wan VACE: Wan's blocks, beside a second stack of them that turns the control video into hints."""

from typing import Any

from diffusers.models.transformers import transformer_wan_vace as source
from torch import Tensor

from surestep import ops
from surestep.blocks.call import Call, Example
from surestep.blocks.dit import layers
from surestep.blocks.layers import linear
from surestep.models import wan
from surestep.models.spec import TokenPlan, diffusion_transformer


def _control_block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> tuple[Tensor | None, Tensor]:
    x = control_hidden_states
    if block.proj_in is not None:
        wan.norms_of(call, block)  # It may decline, which has to come before any layer is called.
        x = ops.gated_sum(linear(call, block.proj_in, x), hidden_states)
    x = wan.run_block(call, block, x, encoder_hidden_states, temb, rotary_emb)
    return None if block.proj_out is None else linear(call, block.proj_out, x), x


def _example(block: Any) -> Example:
    settings, inputs, *_ = wan.example(block)
    # Always with both, so that one probe serves every block.
    projections = {"apply_input_projection": True, "apply_output_projection": True}
    return Example(settings | projections, inputs | {"control_hidden_states": inputs["hidden_states"]})


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="attention_kwargs",
    rewrites={
        **wan.TRANSFORMER.rewrites,
        source.WanVACETransformerBlock: layers.block_rewrite(_control_block, _example),
    },
    processors=wan.TRANSFORMER.processors,
    parallel="sequence",
    token_plan=TokenPlan(
        {
            r"(vace_)?blocks\.0": {"hidden_states": 1, "control_hidden_states": 1},
            r"(vace_)?blocks\.\d+": {"rotary_emb": 1},
        },
        output="proj_out",
        local=r".*\.attn2",
    ),
)
