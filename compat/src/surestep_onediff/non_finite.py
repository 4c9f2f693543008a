"""Scripts warm up on `torch.empty` tensors, so NaN or infinity in a call's own arguments is no error here."""

import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from surestep import NonFiniteError
from surestep.runtime.arguments import is_finite

_VAE_PARTS = ("Encoder", "Decoder", "TemporalDecoder")
_lock = threading.RLock()


def call_allowing_non_finite_input(
    module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`call` runs `module`. An output that is not finite still raises if the arguments are finite."""
    name = _non_finite_argument(module, args, kwargs) if _may_be_upcast(module, args) else None
    if name is None:
        try:
            return call(*args, **kwargs)
        except NonFiniteError:
            name = _non_finite_argument(module, args, kwargs)
            if name is None:
                raise
    warnings.warn(
        f"surestep: {type(module).__name__} was given NaN or infinity in its argument {name}, so this call "
        "returns what plain diffusers returns. Unless it is a warm-up, check where that input came from",
        stacklevel=1,
    )
    with _engines_off(module):
        return call(*args, **kwargs)


def _may_be_upcast(module: nn.Module, args: Any) -> bool:
    """Such a call cannot be repeated: before it raises, surestep undoes the pipeline's cast of its VAE."""
    if type(module).__name__ not in _VAE_PARTS or "_surestep" not in vars(module) or not args:
        return False
    sample = args[0]
    is_readable = not (sample.is_meta or (sample.is_cuda and torch.cuda.is_current_stream_capturing()))
    return sample.dtype == torch.float32 and is_readable


def _non_finite_argument(module: nn.Module, args: Any, kwargs: Any) -> str | None:
    named = inspect.signature(type(module).forward).bind_partial(module, *args).arguments | kwargs
    for name, value in named.items():
        # Masks hold infinities on purpose.
        if "mask" not in name and not (
            math.isfinite(value) if isinstance(value, float) else is_finite(value)
        ):
            return name
    return None


@contextmanager
def _engines_off(module: nn.Module) -> Iterator[None]:
    """Unlike `surestep.restore`, this keeps the graphs. Hooks and offloading still wrap the call."""
    with _lock:
        forwards = [vars(inner)["_surestep"] for inner in module.modules() if "_surestep" in vars(inner)]
        engines = [forward.engine for forward in forwards]
        try:
            for forward in forwards:
                forward.engine = None
            yield
        finally:
            for forward, engine in zip(forwards, engines, strict=True):
                forward.engine = engine
