"""New blocks and their inputs, filled from a private generator. An example always comes out the same."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from surestep.blocks.call import Example, Noise, Rewrite
from surestep.weights import layout

_NOISE_PERIOD = 65_537


def build(
    cls: type, rewrite: Rewrite, example: Example, device: torch.device, dtype: torch.dtype
) -> tuple[nn.Module, dict[str, Any]]:
    noise = _NoiseSource(device, dtype)
    with torch.device("meta"):
        block = cls(**example.settings).eval()
    for module in block.modules():
        for name, blank in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if blank.dim() > 1:
                values = noise.draw(blank.shape, math.prod(blank.shape[1:]) ** -0.5)
            else:
                values = noise.draw(blank.shape, 0.3) + (name == "weight")
            setattr(module, name, nn.Parameter(values) if isinstance(blank, nn.Parameter) else values)
        # The process's back end may refuse an example's mask, though the user's calls have none.
        if hasattr(processor := getattr(module, "processor", None), "_attention_backend"):
            processor._attention_backend = "native"  # type: ignore[union-attr]
    if example.complete:
        example.complete(block)
    layout.arrange(block.modules(), rewrite.packs(block))
    return block, {name: _make_input(value, noise) for name, value in example.inputs.items()}


class _NoiseSource:
    """Repeats one short random sequence, since drawing millions of numbers takes seconds on a CPU."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.two_periods = _noise_period().to(dtype).repeat(2).to(device)
        self._start = 0

    def draw(self, shape: tuple[int, ...], deviation: float = 1.0) -> Tensor:
        self._start = (self._start + 7919) % _NOISE_PERIOD
        period = self.two_periods[self._start : self._start + _NOISE_PERIOD]
        return (period.expand(math.prod(shape) // _NOISE_PERIOD + 1, -1) * deviation).resize_(shape)


@cache
def _noise_period() -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(_NOISE_PERIOD, generator=generator, dtype=torch.float32, device="cpu")


def _make_input(value: Any, noise: _NoiseSource) -> Any:
    if isinstance(value, Noise):
        return noise.draw(value)
    if isinstance(value, tuple):
        return tuple(_make_input(item, noise) for item in value)
    return noise.two_periods.new_tensor(value) if isinstance(value, list) else value
