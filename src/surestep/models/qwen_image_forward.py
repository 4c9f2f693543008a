"""Qwen-Image's forward, in a form that a CUDA graph can hold.

diffusers' own copies to the GPU for a mask and for Edit, and reads RoPE tables from a cache that evicts.
"""

import math
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers import transformer_qwenimage as source
from torch import Tensor

from surestep.blocks.call import Call, Example, Noise
from surestep.models.spec import StagedForward

# The name under which a call remembers, for a `modulate_index`, the first token that it marks.
START_OF_REFERENCES = "start of references"
_EMBEDDERS = tuple(filter(None, map(vars(source).get, ("QwenEmbedRope", "QwenEmbedLayer3DRope"))))


def _stage(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: Any,
    encoder_hidden_states_mask: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    controlnet_block_samples: Any = None,
    additional_t_cond: Tensor | None = None,
    return_dict: bool = True,
    **others: Any,
) -> dict[str, Any] | None:
    embedder, mask, start = model.pos_embed, encoder_hidden_states_mask, None
    if any(value is not None for value in others.values()) or type(embedder) not in _EMBEDDERS:
        return None
    if mask is not None and mask.shape != encoder_hidden_states.shape[:2]:
        return None
    if model.zero_cond_t:
        spans = {(math.prod(shapes[0]), sum(map(math.prod, shapes))) for shapes in img_shapes}
        start, end = spans.pop()
        if spans or end != hidden_states.shape[1]:
            return None
    words, device = encoder_hidden_states.shape[1], hidden_states.device
    return {
        "hidden_states": hidden_states,
        "text": encoder_hidden_states,
        "mask": mask,
        "timestep": timestep,
        "more_time": additional_t_cond,
        # Not by calling the layer, which would fire its hooks.
        "rope": type(embedder).forward(embedder, img_shapes, max_txt_seq_len=words, device=device),
        "start_of_references": start,
        "extras": {name: value for name, value in (attention_kwargs or {}).items() if name != "scale"},
        "residuals": controlnet_block_samples,
        "return_dict": return_dict,
    }


def _run(
    call: Call,
    model: Any,
    hidden_states: Tensor,
    text: Tensor,
    mask: Tensor | None,
    timestep: Tensor,
    more_time: Tensor | None,
    rope: tuple[Tensor, Tensor],
    start_of_references: int | None,
    extras: dict[str, Any],
    residuals: Any,
    return_dict: bool,
) -> Any:
    x, text = model.img_in(hidden_states), model.txt_in(model.txt_norm(text))
    timestep, is_reference = timestep.to(x.dtype), None
    if start_of_references is not None:
        timestep = torch.cat([timestep, timestep * 0])
        positions = torch.arange(x.shape[1], device=x.device)
        is_reference = (positions >= start_of_references).int().expand(len(x), -1)
        call.remember(START_OF_REFERENCES, is_reference, start_of_references)
    time = model.time_text_embed(timestep, x, more_time)
    common = {
        "encoder_hidden_states_mask": None if mask is None else mask.bool(),
        "temb": time,
        "image_rotary_emb": rope,
        "joint_attention_kwargs": extras,
        "modulate_index": is_reference,
    }
    blocks = model.transformer_blocks
    for index, block in enumerate(blocks):
        text, x = block(hidden_states=x, encoder_hidden_states=text, **common)
        if residuals is not None:
            x = x + residuals[index // math.ceil(len(blocks) / len(residuals))]
    output = model.proj_out(model.norm_out(x, time if is_reference is None else time.chunk(2)[0]))
    return Transformer2DModelOutput(sample=output) if return_dict else (output,)


def _example(model: Any) -> Example:
    settings = {"in_channels": 8, "out_channels": 2, "joint_attention_dim": 8, "num_layers": 2}
    settings |= {"num_attention_heads": 2, "attention_head_dim": 16, "zero_cond_t": model.zero_cond_t}
    inputs = {
        "hidden_states": Noise((2, 30, 8)),
        "encoder_hidden_states": Noise((2, 7, 8)),
        "encoder_hidden_states_mask": [[1] * 7, [1] * 2 + [0] * 5],
        "timestep": Noise((2,)),
        "controlnet_block_samples": (Noise((2, 30, 32)),) * 2,
    }
    return Example(settings | {"axes_dims_rope": (4, 6, 6)}, inputs, _drive, _fill_tables)


def _drive(forward: Any, inputs: dict[str, Any]) -> Any:
    return forward(**inputs, img_shapes=[[(1, 3, 6), (1, 4, 3)]] * 2)


def _fill_tables(model: Any) -> None:
    blank = model.pos_embed
    model.pos_embed = type(blank)(blank.theta, blank.axes_dim, blank.scale_rope)


FORWARD = StagedForward(_stage, _run, _example, helpers=_EMBEDDERS)
