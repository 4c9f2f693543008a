"""LTX-2's block: a video and an audio stream. Each attends to itself, to the prompt, and to the other."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers import transformer_ltx2 as source
from torch import Tensor, nn

from surestep import ops
from surestep.blocks.call import Call, Example, Noise, NotUnderstoodError, Rewrite
from surestep.blocks.dit import attention, layers
from surestep.blocks.layers import linear
from surestep.blocks.lora import base_of
from surestep.models.spec import diffusion_transformer
from surestep.utils.support import has_diffusers

_PROCESSORS = source.LTX2AudioVideoAttnProcessor, source.LTX2PerturbedAttnProcessor
_QUANTIZED_LAYERS = re.compile(r"\w*attn\d?\.to_\w+(\.0)?|\w*ff\.net\.(0\.proj|2)")
_SELF_ATTENTION = "attn1", "audio_attn1"
_CROSS_ATTENTION = "attn2", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn"


class _Term(NamedTuple):
    """`value + offset`."""

    value: Any = None
    offset: Tensor | None = None


_NONE = _Term()


class _Modulation:
    """The rows of a block's table, each plus its part of the time embedding."""

    def __init__(self, table: Tensor, time: Tensor) -> None:
        self._table, self._time = table.to(time.device), time.unflatten(2, (len(table), -1))
        # With a timestep for each token, each sum would be as large as the tokens, so the norm adds it up.
        self._sums = (self._table + self._time).unbind(2) if time.shape[1] == 1 else None

    def __getitem__(self, row: int) -> _Term:
        return _Term(self._sums[row]) if self._sums else _Term(self._time[:, :, row], self._table[row])


class _Stream:
    """The tokens of the video or of the audio. A residual waits for the next norm, whose pass adds it."""

    def __init__(self, call: Call, block: Any, prefix: str, x: Tensor, time: Tensor) -> None:
        self._call, self._block, self._prefix, self._x = call, block, prefix, x
        self._update: Tensor | None = None
        self._gate = _NONE
        self._terms = _Modulation(call.parameter(block, f"{prefix}scale_shift_table"), time)
        names = (
            *(f"{prefix}norm{index}" for index in "123"),
            "video_to_audio_norm" if prefix else "audio_to_video_norm",
        )
        *self._norms, self._cross_norm = (layers.plain_rms_norm(call, getattr(block, name)) for name in names)

    def attend_to_itself(self, rope: Any, mask: Tensor | None, perturbation: dict[str, Any]) -> None:
        call, attn, terms = self._call, self._layer("attn1"), self._terms
        hidden = self._normed(self._norms[0], terms[1], terms[0], _input_format(call, attn, "qkv"))
        self.add(_attend(call, attn, hidden, None, mask, rope, **perturbation), terms[2])

    def attend_to_prompt(
        self, prompt: Tensor, time: Tensor | None, mask: Tensor | None, is_modulated: bool
    ) -> None:
        call, attn, terms = self._call, self._layer("attn2"), self._terms
        if self._block.cross_attn_adaln:
            table = call.parameter(self._block, f"{self._prefix}prompt_scale_shift_table")
            rows = table.to(self._x) if time is None else table.to(time.device) + time.unflatten(2, (2, -1))
            prompt = torch.addcmul(rows[..., 0, :], prompt, 1 + rows[..., 1, :])
        scale, shift = (terms[7], terms[6]) if is_modulated else (_NONE, _NONE)
        hidden = self._normed(self._norms[1], scale, shift, _input_format(call, attn, "q"))
        self.add(_attend(call, attn, hidden, prompt, mask), terms[8] if is_modulated else _NONE)

    def as_input_of(self, attn: Any, letters: str, terms: _Modulation, row: int) -> Any:
        """For attention between the streams, whose tables have the scale before the shift."""
        return self._normed(
            self._cross_norm, terms[row], terms[row + 1], _input_format(self._call, attn, letters)
        )

    def add(self, update: Tensor, gate: _Term) -> None:
        self._update, self._gate = update, gate

    def feed_forward(self) -> Tensor:
        call, ff, terms = self._call, self._layer("ff"), self._terms
        hidden = self._normed(self._norms[2], terms[4], terms[3], layers.feed_forward_format(call, ff))
        self.add(layers.feed_forward(call, ff, hidden), terms[5])
        self._normed(None, _NONE, _NONE, None)
        return self._x

    def _normed(
        self, norm: ops.Norm | None, scale: _Term, shift: _Term, out_format: ops.Format | None
    ) -> Any:
        terms = scale.value, shift.value, self._update, self._gate.value
        offsets = self._gate.offset, scale.offset, shift.offset
        self._x, hidden = ops.adaptive_rms_norm(self._x, norm, *terms, offsets=offsets, out_format=out_format)
        self._update, self._gate = None, _NONE
        return hidden

    def _layer(self, name: str) -> Any:
        return getattr(self._block, self._prefix + name)


def _block(
    call: Call,
    block: Any,
    hidden_states: Tensor,
    audio_hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor,
    temb: Tensor,
    temb_audio: Tensor,
    temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor,
    temb_ca_gate: Tensor,
    temb_ca_audio_gate: Tensor,
    temb_prompt: Tensor | None = None,
    temb_prompt_audio: Tensor | None = None,
    video_rotary_emb: Any = None,
    audio_rotary_emb: Any = None,
    ca_video_rotary_emb: Any = None,
    ca_audio_rotary_emb: Any = None,
    encoder_attention_mask: Tensor | None = None,
    audio_encoder_attention_mask: Tensor | None = None,
    self_attention_mask: Tensor | None = None,
    audio_self_attention_mask: Tensor | None = None,
    a2v_cross_attention_mask: Tensor | None = None,
    v2a_cross_attention_mask: Tensor | None = None,
    use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True,
    perturbation_mask: Tensor | None = None,
    all_perturbed: Any = None,
) -> tuple[Tensor, Tensor]:
    for name in (*_SELF_ATTENTION, *_CROSS_ATTENTION):
        if (rope_type := getattr(getattr(block, name), "rope_type", "split")) not in ("split", "interleaved"):
            raise NotUnderstoodError(f"has the RoPE type {rope_type!r}")
    video = _Stream(call, block, "", hidden_states, temb)
    audio = _Stream(call, block, "audio_", audio_hidden_states, temb_audio)
    perturbation = (
        {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed}
        if block.perturbed_attn
        else {}
    )
    video.attend_to_itself(video_rotary_emb, self_attention_mask, perturbation)
    audio.attend_to_itself(audio_rotary_emb, audio_self_attention_mask, perturbation)
    video.attend_to_prompt(
        encoder_hidden_states, temb_prompt, encoder_attention_mask, block.video_cross_attn_adaln
    )
    audio.attend_to_prompt(
        audio_encoder_hidden_states,
        temb_prompt_audio,
        audio_encoder_attention_mask,
        block.audio_cross_attn_adaln,
    )

    video_table = call.parameter(block, "video_a2v_cross_attn_scale_shift_table")
    audio_table = call.parameter(block, "audio_a2v_cross_attn_scale_shift_table")
    video_terms = _Modulation(video_table[:4], temb_ca_scale_shift)
    audio_terms = _Modulation(audio_table[:4], temb_ca_audio_scale_shift)
    # Each stream reads the other as it was before either is updated.
    video_update = None
    if use_a2v_cross_attention:
        attn = block.audio_to_video_attn
        tokens = video.as_input_of(attn, "q", video_terms, 0), audio.as_input_of(attn, "kv", audio_terms, 0)
        video_update = _attend(
            call, attn, *tokens, a2v_cross_attention_mask, ca_video_rotary_emb, ca_audio_rotary_emb
        )
        del tokens
    if use_v2a_cross_attention:
        attn = block.video_to_audio_attn
        tokens = audio.as_input_of(attn, "q", audio_terms, 2), video.as_input_of(attn, "kv", video_terms, 2)
        update = _attend(
            call, attn, *tokens, v2a_cross_attention_mask, ca_audio_rotary_emb, ca_video_rotary_emb
        )
        audio.add(update, _Modulation(audio_table[4:], temb_ca_audio_gate)[0])
        del tokens
    if video_update is not None:
        video.add(video_update, _Modulation(video_table[4:], temb_ca_gate)[0])
        del video_update
    return video.feed_forward(), audio.feed_forward()


def _attend(
    call: Call,
    attn: Any,
    x: Tensor,
    context: Tensor | None,
    mask: Tensor | None,
    rope: Any = None,
    key_rope: Any = None,
    **perturbation: Any,
) -> Tensor:
    if not _understands(call, attn):
        named = {"encoder_hidden_states": context, "attention_mask": mask, "query_rotary_emb": rope}
        if context is None:
            return attn(hidden_states=x, **named, **perturbation)
        return attn(x, **named) if key_rope is None else attn(x, **named, key_rotary_emb=key_rope)
    is_skipped, kept = _perturbation_of(attn, **perturbation)
    if is_skipped:
        mixed = attention.project(call, [([attn.to_v], x)])
    else:
        if context is None:
            q, k, v = attention.project(call, [([attn.to_q, attn.to_k, attn.to_v], x)]).chunk(3, 2)
        else:
            q = attention.project(call, [([attn.to_q], x)])
            k, v = attention.project(call, [([attn.to_k, attn.to_v], context)]).chunk(2, 2)
        _normalize_heads(call, attn, q, attn.norm_q, rope)
        _normalize_heads(call, attn, k, attn.norm_k, rope and (key_rope or rope))
        mixed = attention.mix(call, attn, q, k, v, mask=_mask_by_head(call, attn, mask, k), is_shared=True)
        if kept is not None:
            mixed = torch.lerp(v, mixed, kept)
        del q, k, v
    if attn.to_gate_logits is not None:
        gates = linear(call, attn.to_gate_logits, x).sigmoid().mul_(2)
        mixed.unflatten(2, (attn.heads, -1)).mul_(gates[..., None])
    return linear(call, attn.to_out[0], mixed)


def _understands(call: Call, attn: Any) -> bool:
    return attention.understands(call, attn, source.LTX2Attention, _PROCESSORS)


def _input_format(call: Call, attn: Any, letters: str) -> ops.Format | None:
    """The quantized format in which these projections take their input. The gate reads what `q` does."""
    if not (call.matmul_formats and _understands(call, attn)):
        return None
    readers = [getattr(attn, f"to_{letter}") for letter in letters]
    if "q" in letters and attn.to_gate_logits is not None:
        readers.append(attn.to_gate_logits)
    return call.input_format(*readers)


def _perturbation_of(
    attn: Any, perturbation_mask: Tensor | None = None, all_perturbed: Any = None
) -> tuple[bool, Tensor | None]:
    """For STG: whether the values stand in for attention, and otherwise how much of it each sample keeps."""
    if type(attn.processor) is not source.LTX2PerturbedAttnProcessor:
        return False, None
    if all_perturbed is None:
        all_perturbed = perturbation_mask is not None and not perturbation_mask.any()
    return bool(all_perturbed), perturbation_mask


def _normalize_heads(call: Call, attn: Any, x: Tensor, norm: Any, tables: Any) -> None:
    width, is_split, settings = attn.head_dim, attn.rope_type == "split", attention.settings_of(call, norm)
    if tables is not None:
        if is_split:
            # Between the streams, the tables have the video's number of heads and the layer has the audio's.
            width, tables = 2 * tables[0].shape[3], [table.transpose(1, 2) for table in tables]
        else:
            tables = [table.expand(x.shape).unflatten(2, (-1, width)) for table in tables]
    ops.head_norm(x, width, settings, tables and tuple(tables), split=is_split)


def _mask_by_head(call: Call, attn: Any, mask: Tensor | None, keys: Tensor) -> Tensor | None:
    if mask is None:
        return None
    samples, length, _ = keys.shape
    if mask.dim() != 3 or (len(mask), mask.shape[2]) != (samples, length):
        mask = attn.prepare_attention_mask(mask, length, samples)
        return mask.view(samples, attn.heads, -1, mask.shape[-1])
    # The pipelines fill a prompt's padding with learned tokens, and still send a mask, which rules out the
    # fastest kernels. Finding that it is all zeros waits for the GPU, once in a call.
    if call.trusted and mask.is_floating_point() and attn.processor._parallel_config is None:
        call.why_no_graph = "it reads the values of a mask"
        if (is_needed := call.recall("is needed", mask)) is None:
            call.remember("is needed", mask, is_needed := bool(mask.any()))
        if not is_needed:
            return None
    return mask[:, None]


def _packs(block: Any) -> Iterator[list[Any]]:
    """Not the audio's. Those weights share the allocator's segments, so packing leaves holes in VRAM."""
    for attn, letters in ((block.attn1, "qkv"), (block.attn2, "kv")):
        group = [base_of(getattr(attn, f"to_{letter}", None)) for letter in letters]
        if all(type(layer) is nn.Linear for layer in group):
            yield group


def _example(block: Any) -> Example:
    video, audio = block.attn1, block.audio_attn1
    channels, audio_channels = video.inner_dim, audio.inner_dim

    def rope(attn: Any, rows: int) -> tuple[Noise, ...]:
        is_split = video.rope_type == "split"
        return (
            Noise((2, attn.heads, rows, attn.head_dim // 2) if is_split else (2, rows, attn.inner_dim)),
        ) * 2

    settings = {
        "dim": channels,
        "num_attention_heads": video.heads,
        "attention_head_dim": video.head_dim,
        "cross_attention_dim": channels,
        "audio_dim": audio_channels,
        "audio_num_attention_heads": audio.heads,
        "audio_attention_head_dim": audio.head_dim,
        "audio_cross_attention_dim": audio_channels,
        "video_gated_attn": video.to_gate_logits is not None,
        "audio_gated_attn": audio.to_gate_logits is not None,
        "video_cross_attn_adaln": block.video_cross_attn_adaln,
        "audio_cross_attn_adaln": block.audio_cross_attn_adaln,
        "rope_type": video.rope_type,
        "perturbed_attn": block.perturbed_attn,
    }
    inputs = {
        "hidden_states": Noise((2, 30, channels)),
        "audio_hidden_states": Noise((2, 9, audio_channels)),
        "encoder_hidden_states": Noise((2, 7, channels)),
        "audio_encoder_hidden_states": Noise((2, 7, audio_channels)),
        "temb": Noise((2, 1, (9 if block.video_cross_attn_adaln else 6) * channels)),
        "temb_audio": Noise((2, 1, (9 if block.audio_cross_attn_adaln else 6) * audio_channels)),
        "temb_ca_scale_shift": Noise((2, 1, 4 * channels)),
        "temb_ca_audio_scale_shift": Noise((2, 1, 4 * audio_channels)),
        "temb_ca_gate": Noise((2, 1, channels)),
        "temb_ca_audio_gate": Noise((2, 1, audio_channels)),
        "temb_prompt": Noise((2, 1, 2 * channels)),
        "video_rotary_emb": rope(video, 30),
        "audio_rotary_emb": rope(audio, 9),
        "ca_video_rotary_emb": rope(audio, 30),
        "ca_audio_rotary_emb": rope(audio, 9),
        "encoder_attention_mask": Noise((2, 1, 7)),
    }
    if not has_diffusers("0.40"):  # Its blocks cannot do without.
        inputs["temb_prompt_audio"] = Noise((2, 1, 2 * audio_channels))
    return Example(settings, inputs)


TRANSFORMER = diffusion_transformer(
    lora_scale_arg="attention_kwargs",
    rewrites={
        source.LTX2VideoTransformerBlock: Rewrite(_block, _example, quantizes=_QUANTIZED_LAYERS, packs=_packs)
    },
    processors=_PROCESSORS,
    # Its forward may copy coordinates to the GPU, and STG branches on a tensor.
    graph_limit=None,
    # Its `_cp_plan` shards neither split RoPE nor the RoPE between the streams.
    parallel="batch",
)
