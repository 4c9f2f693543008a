"""FlashAttention 3, which users build themselves.

A build may lack a dtype or a head size, or be made for another torch. So each process tries it out before its
race, and a fault only loses it that race: cuDNN then runs, and no fallback is reported.
"""

from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.ops.races import Function, Race
from surestep.utils.tolerances import excess_distance, tolerance

NAME = "FlashAttention 3"
# Every release has it. The later `flash_attn_3.flash_attn_interface` only re-exports it.
_MODULE = "flash_attn_interface"
# Long enough that the time to launch does not decide.
_RACE_TOKENS, _RACE_HEADS = 16384, 12


@cache
def is_installed() -> bool:
    try:
        return find_spec(_MODULE) is not None
    except (ImportError, ValueError):
        return False


def can_read(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """It leaves TMA's alignment unchecked, and ends the process if a launch fails."""
    for x in (q, k, v):
        sample_stride, row_stride, step = x.stride()
        if step != 1 or not (sample_stride and row_stride) or sample_stride % 8 or row_stride % 8:
            return False
        if x.data_ptr() % 16 or not 0 < x.numel() < 2**31 or x.dtype != q.dtype or x.device != q.device:
            return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, *_: object) -> Tensor:
    out = _function()(*(x.unflatten(2, (heads, -1)) for x in (q, k, v)))
    # Until July 2025 it also returned the log-sum-exp.
    return (out if isinstance(out, Tensor) else out[0]).flatten(2)


@cache
def race_against(rival: Function, head_dim: int) -> Race:
    shape = 1, _RACE_TOKENS, _RACE_HEADS * head_dim
    return Race(
        f"{NAME} with heads of {head_dim}",
        attend,
        rival,
        lambda noise: (noise(*shape), noise(*shape), noise(*shape), _RACE_HEADS),
        partial(_try_out, head_dim),
    )


@cache
def _function() -> Function:
    return import_module(_MODULE).flash_attn_func


def _try_out(head_dim: int, device: torch.device, dtype: torch.dtype) -> int:
    """Returns when it was installed, since years of builds share one version number."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn((3, 2, 200, 2, head_dim), generator=generator, device="cpu").to(dtype)
    expected = F.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v)))
    result = attend(q.flatten(2).to(device), k.flatten(2).to(device), v.flatten(2).to(device), 2)
    apart = excess_distance([result.cpu()], [expected.transpose(1, 2).flatten(2)], tolerance("op", dtype))
    if apart is not None:
        raise ArithmeticError(f"its result is off by {apart:.1e}")
    return Path(str(import_module(_MODULE).__file__)).stat().st_mtime_ns
