"""The block of Qwen-Image and its ControlNet. Edit may modulate its reference images as of timestep 0."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import projections
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.dit import attention, layers, rope
from surestep.blocks.dit.attention import Stream
from surestep.blocks.dit.backends import is_native
from surestep.blocks.layers import linear
from surestep.models.qwen_image_forward import FORWARD, START_OF_REFERENCES
from surestep.models.spec import TokenPlan, diffusion_transformer
from surestep.utils.support import has_diffusers

_PROCESSORS = (source.QwenDoubleStreamAttnProcessor2_0,)
_QUANTIZED_LAYERS = re.compile(r"attn\.(to|add)_\w+(\.0)?|(img|txt)_mlp\.net\.(0\.proj|2)")
# Before 0.39, diffusers' blocks take the prompt's mask but never read it. In 0.37 and 0.38, the model puts a
# mask over all keys among the attention's arguments instead.
_READS_TEXT_MASK = has_diffusers("0.39")
_SENDS_KEY_MASK = has_diffusers("0.37") and not _READS_TEXT_MASK


class _Run(NamedTuple):
    """Adjacent tokens that share a modulation: a shift, a scale and a gate for each half of the block."""

    tokens: slice
    terms: Sequence[Tensor]


def _block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, attn, extras = hidden_states, encoder_hidden_states, block.attn, joint_attention_kwargs or {}
    norms = block.img_norm1, block.txt_norm1, block.img_norm2, block.txt_norm2
    norm, text_norm, last_norm, last_text_norm = (layers.plain_norm(call, each) for each in norms)
    if getattr(attn, "fused_projections", False):
        raise NotUnderstoodError("has fused projections, which its processor does not read")
    if _has_references(block) != (modulate_index is not None):
        raise NotUnderstoodError("has only one of zero_cond_t and modulate_index")
    if modulate_index is None:
        runs = [_Run(slice(None), _modulation(call, block.img_mod, temb).chunk(6, 2))]
        text_modulation = _modulation(call, block.txt_mod, temb)
    else:
        start = _start_of_references(call, modulate_index, x)
        halves = _modulation(call, block.img_mod, temb).chunk(2)
        spans = zip((0, start), (start, x.shape[1]), halves, strict=True)
        runs = [_Run(slice(first, end), half.chunk(6, 2)) for first, end, half in spans if first < end]
        text_modulation = _modulation(call, block.txt_mod, temb, slice(len(temb) // 2))
    text_shift, text_scale, *text_terms = text_modulation.chunk(6, 2)

    unknown = [name for name in extras if not (_SENDS_KEY_MASK and name == "attention_mask")]
    is_ours = attention.understands(call, attn, Attention, _PROCESSORS, unknown)
    out_format = attention.input_format(call, attn, with_added=True) if is_ours else None
    hidden = ops.empty_tokens(x.shape, x, out_format)
    for tokens, (shift, scale, *_) in runs:
        ops.adaptive_norm(x[:, tokens], norm, scale, shift, out=hidden[:, tokens])
    hidden_text = ops.adaptive_norm(text, text_norm, text_scale, text_shift, out_format=out_format)[1]
    if is_ours:
        if not _READS_TEXT_MASK:
            mask = _given_mask(attn, extras.get("attention_mask"), (len(x), text.shape[1] + x.shape[1]))
        else:
            mask = _key_mask(call, encoder_hidden_states_mask, x.shape[1])
        update, text_update = _attend(call, attn, hidden, hidden_text, mask, image_rotary_emb)
    else:
        update, text_update = attn(
            hidden_states=hidden,
            encoder_hidden_states=hidden_text,
            encoder_hidden_states_mask=encoder_hidden_states_mask,
            image_rotary_emb=image_rotary_emb,
            **extras,
        )
    del hidden
    x = _add_feed_forward(call, last_norm, block.img_mlp, x, update, runs)
    text = layers.add_feed_forward(call, last_text_norm, block.txt_mlp, text, text_update, text_terms)
    return layers.clipped(text), layers.clipped(x)


def _has_references(block: Any) -> bool:
    """diffusers 0.36 lacks the setting."""
    return getattr(block, "zero_cond_t", False)


def _modulation(call: Call, mod: Any, time: Tensor, rows: slice = slice(None)) -> Tensor:
    """[samples, 1, all terms' channels]."""
    if not (call.owns(mod, nn.Sequential) and len(mod) == 2 and call.owns(mod[0], nn.SiLU)):
        return mod(time[rows])[:, None]
    if (activated := call.recall("SiLU", time)) is None:
        activated = mod[0](time)
        call.remember("SiLU", time, activated)
    return call.aside(lambda: linear(call, mod[1], activated[rows]), activated)[:, None]


def _start_of_references(call: Call, index: Tensor, x: Tensor) -> int:
    """The model marks the reference images' tokens, which follow those of the image that it generates."""
    if index.shape not in (x.shape[:2], (1, x.shape[1])):
        raise NotUnderstoodError(f"was given a modulate_index of shape {list(index.shape)}")
    if (start := call.recall(START_OF_REFERENCES, index)) is None:
        call.why_no_graph = "it reads modulate_index on the host"
        is_marked = index.cpu() != 0
        start = int((~is_marked[0]).sum())
        if is_marked[:, :start].any() or not is_marked[:, start:].all():
            raise NotUnderstoodError("has reference images that begin at different tokens")
        call.remember(START_OF_REFERENCES, index, start)
    return start


def _attend(
    call: Call, attn: Any, x: Tensor, text: Tensor, mask: Tensor | None, rotations: Any
) -> tuple[Tensor, Tensor]:
    tables, text_tables = (rope.from_complex(call, each) for each in rotations) if rotations else (None, None)
    mixed = attention.attend(
        call, attn, Stream(text, text_tables, is_added=True), Stream(x, tables), mask=mask
    )
    words = text.shape[1]
    return (
        linear(call, attn.to_out[0], mixed[:, words:].contiguous()),
        linear(call, attn.to_add_out, mixed[:, :words].contiguous()),
    )


def _key_mask(call: Call, text_mask: Tensor | None, image_tokens: int) -> Tensor | None:
    if text_mask is None:
        return None
    name = f"mask with {image_tokens} more keys"
    if (mask := call.recall(name, text_mask)) is None:
        mask = F.pad(text_mask, (0, image_tokens), value=1)[:, None, None]
        call.remember(name, text_mask, mask)
    return mask


def _given_mask(attn: Any, mask: Tensor | None, keys: tuple[int, int]) -> Tensor | None:
    """As diffusers' native back end reads it. Any other is handed the mask as it is."""
    if mask is None or not is_native(attn):
        return mask
    return mask[:, None, None] if mask.shape == keys else mask[(None,) * (4 - mask.dim())]


def _add_feed_forward(
    call: Call, norm: ops.Norm, ff: Any, x: Tensor, update: Tensor, runs: Sequence[_Run]
) -> Tensor:
    """`layers.add_feed_forward`, with a pass over each run and one matmul over them all."""
    if len(runs) == 1:
        return layers.add_feed_forward(call, norm, ff, x, update, runs[0].terms[2:])
    hidden = ops.empty_tokens(x.shape, x, layers.feed_forward_format(call, ff))
    totals = [
        ops.adaptive_norm(x[:, tokens], norm, scale, shift, update[:, tokens], gate, out=hidden[:, tokens])[0]
        for tokens, (_, _, gate, shift, scale, _) in runs
    ]
    update = layers.feed_forward(call, ff, hidden)
    del hidden
    out = x.new_empty(x.shape)
    for total, (tokens, terms) in zip(totals, runs, strict=True):
        torch.addcmul(total, update[:, tokens], terms[5], out=out[:, tokens])
    return out


def _example(block: Any) -> Example:
    heads, width, has_references = block.num_attention_heads, block.attention_head_dim, _has_references(block)
    settings = {
        "dim": heads * width,
        "num_attention_heads": heads,
        "attention_head_dim": width,
    }
    inputs: dict[str, Any] = {
        "hidden_states": Noise((2, 30, heads * width)),
        "encoder_hidden_states": Noise((2, 7, heads * width)),
        "encoder_hidden_states_mask": [[1] * 7, [1] * 2 + [0] * 5],
        "temb": Noise((4 if has_references else 2, heads * width)),
        "image_rotary_emb": (Noise((30, width // 2, 2)), Noise((7, width // 2, 2))),
    }
    if has_references:
        settings["zero_cond_t"], inputs["modulate_index"] = True, [[0] * 18 + [1] * 12] * 2
    return Example(settings, inputs, _drive)


def _drive(forward: Any, inputs: dict[str, Any]) -> Any:
    """An example's tensors all come in the block's dtype."""
    retyped = {
        "encoder_hidden_states_mask": inputs["encoder_hidden_states_mask"].bool(),
        "image_rotary_emb": tuple(torch.view_as_complex(each.float()) for each in inputs["image_rotary_emb"]),
    }
    if _SENDS_KEY_MASK:
        mask = F.pad(retyped["encoder_hidden_states_mask"], (0, inputs["hidden_states"].shape[1]), value=1)
        retyped["joint_attention_kwargs"] = {"attention_mask": mask}
    return forward(**inputs | retyped)


_SHARED_FIELDS: dict[str, Any] = {
    "rewrites": {
        source.QwenImageTransformerBlock: Rewrite(
            _block, _example, quantizes=_QUANTIZED_LAYERS, packs=projections.groups_in
        )
    },
    "processors": _PROCESSORS,
}
TRANSFORMER = diffusion_transformer(
    lora_scale_arg="attention_kwargs",
    staged_forward=FORWARD if _READS_TEXT_MASK else None,
    # About 720². Each length of prompt needs a capture, which pays only where the host is the bottleneck.
    graph_limit=2**17 if _READS_TEXT_MASK else None,
    parallel="sequence",
    token_plan=TokenPlan({"": {"controlnet_block_samples": 1}}),
    **_SHARED_FIELDS,
)
CONTROLNET = diffusion_transformer(
    role="controlnet",
    lora_scale_arg="joint_attention_kwargs",
    # Its forward copies to the GPU for a mask, and its RoPE tables lie in a cache that evicts.
    graph_limit=None,
    parallel="batch",
    **_SHARED_FIELDS,
)
