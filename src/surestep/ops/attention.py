"""Unmasked attention over tokens whose heads lie side by side in the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops import flash_attention
from surestep.ops.backend import HALVES, forced_backend, has_kernels, is_hopper, is_tf32_in_fp16, kernels
from surestep.ops.op import op
from surestep.ops.quantized_attention import attend_if_asked
from surestep.ops.races import Race
from surestep.ops.tokens import even_rows
from surestep.utils import torch_private

_MAX_FUSED_HEAD_DIM = 256
_INNER_HEAD_DIM, _INNER_KEYS = 160, 256
LARGEST_LIBRARY_BATCH = 65_535  # PyTorch's attention kernels put the batch on a short grid axis.
_MAX_SCORES = 2**26


def attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, *, few_keys: bool = False, lanes: int | None = None
) -> Tensor:
    """Attend within each sample. `few_keys` marks a layer that reads a prompt.

    With `lanes`, positions are [frames, lanes], and each lane attends along its own frames.
    """
    samples, rows, channels = q.shape
    head_dim = channels // heads
    if k.shape != v.shape or (k.shape[0], k.shape[2]) != (samples, heads * head_dim):
        raise ValueError(
            f"attention with {heads} heads needs k and v of shape [{samples}, keys, {heads * head_dim}], "
            f"got {list(k.shape)} and {list(v.shape)}"
        )
    if lanes and (rows % lanes or k.shape[1] % lanes):
        raise ValueError(
            f"attention needs lengths divisible by lanes={lanes}, got {rows} queries and {k.shape[1]} keys"
        )
    mixed = None if few_keys or lanes else attend_if_asked(q, k, v, heads)
    return _attention(q, k, v, heads, few_keys, lanes) if mixed is None else mixed


@op(q=(2, 18), k=(2, 21), v=(2, 21), lanes=3)
def _attention(q: Tensor, k: Tensor, v: Tensor, heads: int, few_keys: bool, lanes: int | None) -> Tensor:
    if lanes is not None:
        by_lane = (t.unflatten(1, (-1, lanes)).transpose(1, 2).flatten(0, 1) for t in (q, k, v))
        mixed = _attention.reference(*by_lane, heads, few_keys, None)
        return mixed.unflatten(0, (len(q), lanes)).transpose(1, 2).flatten(1, 2)
    if len(q) > LARGEST_LIBRARY_BATCH:
        slices = zip(*(t.split(LARGEST_LIBRARY_BATCH) for t in (q, k, v)), strict=True)
        return torch.cat([_attention.reference(*piece, heads, few_keys, None) for piece in slices])
    out = F.scaled_dot_product_attention(_by_head(q, heads), _by_head(k, heads), _by_head(v, heads))
    return out.transpose(1, 2).flatten(2)


def _is_short(q: Tensor, k: Tensor, v: Tensor, heads: int, few_keys: bool, lanes: int | None) -> bool:
    # As at SD 1.5's inner levels. cuDNN is no faster there, and takes up to a second to build for each size.
    is_inner = q.shape[2] == _INNER_HEAD_DIM * heads and k.shape[1] <= _INNER_KEYS and is_hopper(q.device)
    is_short = bool(few_keys or lanes) or is_inner
    return is_short and q.shape[2] <= _MAX_FUSED_HEAD_DIM * heads and _suits_kernels(q, k, v)


@_attention.implementation("the kernel for attention to few keys", _is_short)
def _short_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, _: bool, lanes: int | None) -> Tensor:
    if k.stride() != v.stride():
        k, v = k.contiguous(), v.contiguous()
    return kernels().attention.attention(even_rows(q), even_rows(k), even_rows(v), heads, lanes)


def _is_wide(q: Tensor, k: Tensor, v: Tensor, heads: int, _: bool, lanes: int | None) -> bool:
    is_wide = heads == 1 and not lanes and q.shape[2] > _MAX_FUSED_HEAD_DIM and k.numel() > 0
    return is_wide and (torch_private.mm_takes_out_dtype or not q.is_cuda) and has_kernels(q, k, v)


@_attention.implementation(
    "the kernel for attention with one wide head", lambda q, *rest: q.dtype in HALVES and _is_wide(q, *rest)
)
def _wide_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return _attend_by_matmuls(q, k, v, q.new_empty(q.shape))


@_attention.implementation(
    "the kernel for fp32 attention on fp16 operands",
    lambda q, *rest: q.dtype == torch.float32 and is_tf32_in_fp16() and _is_wide(q, *rest),
)
def _wide_attention_in_fp16(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    """The softmax magnifies an error in its scores, so each of q and k is the sum of two fp16 terms."""
    q_peak, k_peak, v_peaks = _peaks(q, (1, 2)), _peaks(k, (1, 2)), _peaks(v, (1,))
    balance = k_peak.sqrt() / q_peak.sqrt()
    (q_high, q_low), (k_high, k_low) = _as_two_halves(q * balance), _as_two_halves(k / balance)
    queries, keys = torch.cat([q_low, q_high, q_high], 2), torch.cat([k_high, k_low, k_high], 2)
    return _attend_by_matmuls(queries, keys, (v / v_peaks).half(), q.new_empty(q.shape)).mul_(v_peaks)


def _peaks(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, axes, keepdim=True).clamp_(min=1e-30)


def _as_two_halves(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x.half()
    return high, (x - high).half()


def _attend_by_matmuls(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Two plain matmuls, a slice of the queries at a time: fused kernels are slow on one very wide head."""
    keys, softmax = k.shape[1], kernels().softmax
    if padding := -keys % softmax.ALIGNMENT:
        k, v = F.pad(k, (0, 0, 0, padding)), F.pad(v, (0, 0, 0, padding))
    step = max(128, _MAX_SCORES // keys // 128 * 128)
    for sample in range(len(q)):
        for queries, mixed in zip(q[sample].split(step), out[sample].split(step), strict=True):
            scores = _matmul_in_fp32(queries, k[sample].T)
            probabilities = softmax.softmax(scores, keys, v.shape[2] ** -0.5, q.dtype)
            del scores
            torch.div(_matmul_in_fp32(probabilities, v[sample]), softmax.GAIN, out=mixed)
    return out


def _suits_cudnn(q: Tensor, k: Tensor, v: Tensor, heads: int, _: bool, lanes: int | None) -> bool:
    samples, rows, channels = q.shape
    return (
        q.dtype in HALVES
        and is_hopper(q.device)
        and lanes is None
        and channels % (8 * heads) == 0
        and channels <= _MAX_FUSED_HEAD_DIM * heads
        and samples <= LARGEST_LIBRARY_BATCH
        and min(rows, k.shape[1]) > 1
        and torch_private.cudnn_attention is not None
        and torch.backends.cuda.cudnn_sdp_enabled()
    )


def _excerpt(out: Tensor, q: Tensor, k: Tensor, v: Tensor, heads: int, *rest: object) -> tuple[Tensor, Any]:
    """The last sample's last two heads, for queries from all over it."""
    count = min(heads, 2)
    channels, rows = slice(-count * (q.shape[2] // heads), None), slice(None, None, q.shape[1] // 32 + 1)
    k, v = k[-1:, :, channels], v[-1:, :, channels]
    return out[-1:, rows, channels], (q[-1:, rows, channels], k, v, count, *rest)


def flash_race(head_dim: int) -> Race:
    return flash_attention.race_against(_cudnn_attention, head_dim)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, heads: int, few_keys: bool, lanes: int | None) -> bool:
    return (
        flash_attention.is_installed()
        and not forced_backend()
        and _suits_cudnn(q, k, v, heads, few_keys, lanes)
        and flash_attention.can_read(q, k, v)
        and flash_race(q.shape[2] // heads).is_faster(q.device, q.dtype)
    )


_attention.implementation(flash_attention.NAME, _suits_flash, _excerpt)(flash_attention.attend)


@_attention.implementation("cuDNN's attention", _suits_cudnn, _excerpt)
def _cudnn_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, *_: object) -> Tensor:
    q, k, v = _by_head(q, heads), _by_head(k, heads), _by_head(v, heads)
    return torch_private.cudnn_attention(q, k, v, None, False)[0].transpose(1, 2).flatten(2)


def _suits_kernels(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.dtype in HALVES and k.numel() > 0 and has_kernels(q, k, v)


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    (samples, rows, channels), (sample_stride, row_stride, step) = tokens.shape, tokens.stride()
    head_dim = channels // heads
    return tokens.as_strided(
        (samples, heads, rows, head_dim), (sample_stride, head_dim * step, row_stride, step)
    )


def _matmul_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()
