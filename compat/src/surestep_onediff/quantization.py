"""nexfort's quantization, as surestep's FP8."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

import surestep

DENOISERS = ("unet", "controlnet", "fast_unet", "prior", "decoder", "transformer", "transformer_2")
# On the module, since scripts compile it afterwards, without asking for quantization again.
_MARK = "_onediff_fp8"


def quantize_pipe(
    pipe: Any,
    quant_submodules_config_path: Any = None,
    top_percentage: int = 90,
    *,
    ignores: Iterable[str] = (),
    **kwargs: Any,
) -> Any:
    """In place. Whatever `quant_type` says, and whichever layers the file ranks, surestep chooses."""
    ignored = tuple(ignores)
    for name in DENOISERS:
        if name not in ignored and isinstance(part := getattr(pipe, name, None), nn.Module):
            quantize(part)
    return pipe


def quantize(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    setattr(model, _MARK, True)
    return accelerate(model)


def is_quantized(module: Any) -> bool:
    return getattr(module, _MARK, False)


def accelerate(module: Any, graphs: Literal["auto", False] = "auto") -> Any:
    return surestep.accelerate(module, graphs=graphs, fp8=is_quantized(module))
