"""Z-Image's block: one stream, with an RMSNorm before and after both its attention and its SwiGLU."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_z_image as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks import lora, projections
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.dit import attention, layers, rope
from surestep.blocks.layers import linear
from surestep.models import z_image_forward
from surestep.models.spec import Inputs, TokenPlan, diffusion_transformer

_PROCESSORS = (source.ZSingleStreamAttnProcessor,)
_QUANTIZED_LAYERS = re.compile(r"attention\.to_\w+(\.0)?|feed_forward\.w\d")
_CHUNKS_AFTER_OOM = 16
# The order of the modulation's terms.
_SCALE, _GATE, _LAST_SCALE, _LAST_GATE = range(4)


def _block(
    call: Call,
    block: Any,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor | None,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor:
    attn, ff = block.attention, block.feed_forward
    norms = block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2
    norm, update_norm, ff_norm, last_norm = (layers.plain_rms_norm(call, each) for each in norms)
    if update_norm.gamma is None or last_norm.gamma is None:
        raise NotUnderstoodError("has an RMSNorm with no weight")
    if getattr(attn, "fused_projections", False):
        raise NotUnderstoodError("has fused projections, which its processor does not read")
    if attn_mask is not None and attn_mask.dim() not in (2, 4):
        raise NotUnderstoodError(f"was given a mask of shape {list(attn_mask.shape)}")
    term = _modulation(call, block, adaln_input, noise_mask, adaln_noisy, adaln_clean)

    is_ours = attention.understands(call, attn, Attention, _PROCESSORS)
    out_format = attention.input_format(call, attn) if is_ours else None
    _, hidden = ops.adaptive_rms_norm(x, norm, term(_SCALE), out_format=out_format)
    if is_ours:
        stream = attention.Stream(hidden, None if freqs_cis is None else rope.from_complex(call, freqs_cis))
        mask = attn_mask[:, None, None] if attn_mask is not None and attn_mask.dim() == 2 else attn_mask
        update = linear(call, attn.to_out[0], attention.attend(call, attn, stream, mask=mask))
        del stream
    else:
        update = attn(hidden, attention_mask=attn_mask, freqs_cis=freqs_cis)
    del hidden

    is_ours = call.owns(ff, source.FeedForward)
    out_format = call.input_format(ff.w1, ff.w3) if is_ours else None
    x, hidden = ops.adaptive_rms_norm(
        x,
        ff_norm,
        term(_LAST_SCALE),
        None,
        update,
        term(_GATE),
        update_norm=update_norm,
        out_format=out_format,
    )
    del update
    if not is_ours:
        update = ff(hidden)
    elif call.slice_elements:
        update = torch.cat([_swiglu(call, ff, rows) for rows in hidden.chunk(_CHUNKS_AFTER_OOM, 1)], 1)
    else:
        update = _swiglu(call, ff, hidden)
    return ops.adaptive_rms_norm(x, None, update=update, gate=term(_LAST_GATE), update_norm=last_norm)[0]


def _modulation(
    call: Call, block: Any, time: Any, noise_mask: Tensor | None, noisy_time: Any, clean_time: Any
) -> Callable[[int], Tensor | None]:
    """Gives a term by its number. Omni's differ from token to token, so each is made only when it is due."""
    if not block.modulation:
        return lambda _: None
    if noise_mask is None:
        return _terms(call, block.adaLN_modulation, time).__getitem__
    noisy, clean = (_terms(call, block.adaLN_modulation, each) for each in (noisy_time, clean_time))
    is_noisy = noise_mask[..., None] == 1
    return lambda number: torch.where(is_noisy, noisy[number], clean[number])


def _terms(call: Call, mod: Any, time: Tensor) -> tuple[Tensor, ...]:
    """Each is [samples, 1, channels]."""
    is_plain = call.owns(mod, nn.Sequential) and len(mod) == 1

    def project() -> tuple[Tensor, Tensor]:
        joint = (linear(call, mod[0], time) if is_plain else mod(time))[:, None]
        return joint, joint.tanh()  # One launch for both gates costs less than sparing the scales would save.

    (scale, _, last_scale, _), (_, gate, _, last_gate) = (
        each.chunk(4, 2) for each in call.aside(project, time)
    )
    return scale, gate, last_scale, last_gate


def _swiglu(call: Call, ff: Any, x: Tensor) -> Tensor:
    gate, value = attention.project(call, [([ff.w1, ff.w3], x)]).chunk(2, 2)
    return layers.through_swiglu(call, ff.w2, gate, value, overwrite=True)


def _packs(block: Any) -> Iterator[list[Any]]:
    yield from projections.groups_in(block)
    pair = [lora.base_of(getattr(block.feed_forward, name, None)) for name in ("w1", "w3")]
    if all(type(layer) is nn.Linear for layer in pair):
        yield pair


def _example(block: Any) -> Example:
    heads = block.dim // block.head_dim
    settings = {
        "layer_id": 0,
        "dim": block.dim,
        "n_heads": heads,
        "n_kv_heads": heads,
        "norm_eps": 1e-5,
        "qk_norm": block.attention.norm_q is not None,
        "modulation": block.modulation,
    }
    inputs = {
        "x": Noise((2, 32, block.dim)),
        "attn_mask": [[1] * 32, [1] * 12 + [0] * 20],
        "freqs_cis": Noise((2, 32, block.head_dim // 2, 2)),
        "times": Noise((2, 2, min(block.dim, source.ADALN_EMBED_DIM))),
    }
    return Example(settings, inputs, _drive)


def _drive(forward: Any, inputs: dict[str, Any]) -> Any:
    """Once with one timestep, and once with Omni's two."""
    mask, (noisy, clean) = inputs["attn_mask"].bool(), inputs["times"]
    common = inputs["x"], mask, torch.view_as_complex(inputs["freqs_cis"].float())
    if not hasattr(source, "select_per_token"):  # diffusers 0.36 has no Omni.
        return forward(*common, noisy)
    return forward(*common, noisy), forward(*common, None, mask.long(), noisy, clean)


TRANSFORMER = diffusion_transformer(
    inputs=Inputs("x", "t", "cap_feats"),
    lora_scale_arg="joint_attention_kwargs",
    rewrites={
        source.ZImageTransformerBlock: Rewrite(_block, _example, quantizes=_QUANTIZED_LAYERS, packs=_packs)
    },
    processors=_PROCESSORS,
    staged_forward=z_image_forward.FORWARD,
    parallel="sequence",
    token_plan=TokenPlan(
        {
            "": {"controlnet_block_samples": 1},
            r"layers\.0": {"x": 1},
            # The mask stays whole, since attention sees the keys in their original order.
            r"layers\.\d+": {"freqs_cis": 1, "noise_mask": 1},
            r"all_final_layer\.[\d-]+": {"noise_mask": 1},
        },
        output=r"all_final_layer\.[\d-]+",
        local=r"\w+_refiner\.\d+\.attention",
    ),
)
