"""The shapes and dtypes of a call's arguments as JSON, and made-up arguments that fit them."""

from typing import Any

import torch
from torch import Tensor


def outline(value: Any) -> Any:
    """Raises `TypeError` for an object that has none."""
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"shape": list(value.shape), "dtype": dtype, "device": value.device.type}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return {type(value).__name__: [outline(item) for item in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: outline(item) for key, item in value.items()}}
    raise TypeError(f"was given a {type(value).__name__}")


def made_up(outlined: Any, device: torch.device, generator: torch.Generator) -> Any:
    """Tensors that were not on the CPU go to `device`."""
    match outlined:
        case {"shape": shape, "dtype": name, "device": device_type}:
            dtype = getattr(torch, name)
            drawn = torch.randn(shape, generator=generator, device="cpu")
            return (drawn if dtype.is_floating_point else drawn.fill_(1)).to(
                device_type if device_type == "cpu" else device, dtype
            )
        case {"tuple": items}:
            return tuple(made_up(item, device, generator) for item in items)
        case {"list": items}:
            return [made_up(item, device, generator) for item in items]
        case {"dict": items}:
            return {key: made_up(item, device, generator) for key, item in items.items()}
    return outlined
